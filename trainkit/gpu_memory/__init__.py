"""The model of PyTorch's CUDA allocator."""
