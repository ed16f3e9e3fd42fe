"""One step of each kind of datapath, for a tile of accumulators."""
