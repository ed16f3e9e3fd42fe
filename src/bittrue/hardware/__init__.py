"""Records for GPUs, their matrix instructions and the datapaths behind them."""
