"""The CPU kernels, written in Numba. Only the compiler imports the modules of this package.

The kernels:

    matmul       the base model's GEMM, on weights packed into panels
    quantized    the same on int8, FP8, int4, NF4 and FP4 weights
    lora         SGMV shrink and expand from the paged LoRA pool, and an adapter's scale and shift
    experts      routing, and both of those grouped by expert
    attention    RoPE, writing to the KV cache, and paged attention; `latent_attention` has them for latents
    recurrent    the convolution, the scan and the gated norm of gated DeltaNet and Mamba-2
    pointwise    RMSNorm, activations and gates
    worker       the loop with which each thread of the pool runs them

What they are built from, since Numba itself has neither raw pointers nor SIMD types:

    jit          the decorators `inline` (Numba's Python) and `instruction` (LLVM IR)
    pointers     C-like pointers
    vectors      SIMD vectors of float32
    tiles        the accumulators of a GEMM micro-kernel, held in registers
    floats       conversions of float16 and bfloat16
    codes        dequantisation in registers

A kernel is a function of `(job, jobs, ...)`. Like a CUDA kernel with `blockIdx` and `gridDim`, it is called once for
each job, on any thread, and no job depends on another. Tensors are contiguous and arrive as raw pointers, so nothing
here checks bounds: the runner's `InputBatch` has checked every index.

This module defines a launch record, through which Python hands a kernel to the threads: a row of 64-bit words.
"""

# The index of each word. Every thread writes the two counters, so they lie a cache line away from the other words.
TAKEN = 0  # how many jobs have been started
DONE = 1  # how many jobs have finished
FUNCTION = 9  # the kernel's address; 0 ends a list of launches
JOBS = 10  # how many jobs there are
ARGUMENTS = 11  # the kernel's arguments start here, one to a word
LAUNCH_WORDS = 40
