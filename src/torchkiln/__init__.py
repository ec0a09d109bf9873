"""Builds, audits, tests and publishes PyTorch extensions for x86_64 and ppc64le clusters."""
