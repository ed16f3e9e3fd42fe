"""A whole model on a server."""
