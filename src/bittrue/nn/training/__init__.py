"""The backward pass, and what lasts from one step to the next."""
