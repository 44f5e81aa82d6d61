"""The CUDA back end: PyTorch holds the arrays, and Triton kernels compute on them."""
