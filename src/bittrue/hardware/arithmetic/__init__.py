"""What a GPU computes: datapaths, instructions and orders along K."""
