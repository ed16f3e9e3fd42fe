"""The kernels for CUDA GPUs. Importing any module here needs Triton."""
