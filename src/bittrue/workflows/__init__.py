"""Whole jobs: comparing recipes, searching for one, and generating."""
