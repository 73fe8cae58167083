"""What runs before a shard serves: the memory probe, the kernels' self-check and the check of a Transformers class."""
