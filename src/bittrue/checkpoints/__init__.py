"""Quantised models on disk."""
