"""Rewrites a source tree so that it runs without some of the modules that it imports."""
