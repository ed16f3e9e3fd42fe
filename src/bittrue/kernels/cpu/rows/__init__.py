"""Products of a few rows, which read B where it lies and make it floats only in registers."""
