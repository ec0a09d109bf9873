"""The smoke suite. It imports only the standard library and the packages under test."""
