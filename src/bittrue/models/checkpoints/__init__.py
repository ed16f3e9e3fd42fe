"""Quantised checkpoints on disk: writing compressed-tensors, and reading that and what other libraries write."""
