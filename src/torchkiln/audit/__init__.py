"""Check a finished conda package or wheel against a cell."""
