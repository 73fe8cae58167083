"""The shard: the worker process that runs a model, or its part of one under tensor parallelism, on one device.

It holds the tensors, and no state that the router cannot send again. This package is not a public API.
"""

KERNEL_CACHE_VARIABLE = "LORAFLEET_KERNEL_CACHE"  # the folder for the CPU's compiled kernels
