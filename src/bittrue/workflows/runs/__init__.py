"""Sharing work among processes, and resuming it."""
