"""Compilers, CUDA toolkits, QEMU and other programs, set up in the cache."""
