"""Casting elements and quantising tensors."""
