"""The GPU back end: Triton kernels between PyTorch's matrix products. It also runs under TRITON_INTERPRET=1."""
