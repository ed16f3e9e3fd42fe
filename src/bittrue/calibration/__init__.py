"""Fixing scales and weights from a sample of inputs."""
