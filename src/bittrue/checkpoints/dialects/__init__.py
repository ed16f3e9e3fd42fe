"""How each library spells a quantised layer's tensors."""
