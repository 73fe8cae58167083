"""The CPU back end: kernels written in Numba, compiled once for the processor, and run on PyTorch's own threads.

`source/` has the kernels. `compiler` turns each into machine code, which `library` caches and loads. `backend` runs a
step as a list of `launches`, whose jobs the `thread_pool` shares out. All arithmetic is float32.
"""
