"""Catching a model's matrix products as it runs."""
