"""Records that say which format each operand of each layer gets."""
