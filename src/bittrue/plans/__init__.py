"""What each layer stores, and how a GPU multiplies it."""
