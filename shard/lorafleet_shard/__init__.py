"""The shard: owns tensors, and nothing that the router cannot send again. Private."""

KERNEL_CACHE_VARIABLE = "LORAFLEET_KERNEL_CACHE"  # the folder for the CPU's compiled kernels
