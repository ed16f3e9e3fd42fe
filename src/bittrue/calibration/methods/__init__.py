"""The built-in methods of calibration."""
