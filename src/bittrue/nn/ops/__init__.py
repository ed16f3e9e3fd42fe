"""Each kind of product, carried out as its decision says."""
