"""How fast a GPU is, and what it draws."""
