"""The time and power of one kernel."""
