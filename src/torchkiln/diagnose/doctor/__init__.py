"""Looks at this machine and the active environment before anything is built."""
