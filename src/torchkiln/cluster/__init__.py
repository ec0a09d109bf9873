"""Many cells at once: the matrix, and running it on a scheduler."""
