"""Choosing each layer's precision."""
