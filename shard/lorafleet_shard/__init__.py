"""The shard: owns tensors, and nothing that the router cannot send again. Private."""
