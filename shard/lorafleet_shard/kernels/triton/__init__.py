"""The GPU back end: Triton kernels between cuBLAS products. It also runs under TRITON_INTERPRET=1."""
