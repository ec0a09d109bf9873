"""Turns a request into a cell and the steps that fill it. Compiles nothing."""
