"""Running a PyTorch model on an emulated tensor core."""
