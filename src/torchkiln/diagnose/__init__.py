"""Says why something broke, from a log or from the machine."""
