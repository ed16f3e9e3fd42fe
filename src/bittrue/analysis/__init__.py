"""Looking inside: what a format does to a number, a dot product or a tensor, and what a black box computes."""
