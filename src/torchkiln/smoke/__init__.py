"""Installs packages into a new environment and runs the smoke suite there."""
