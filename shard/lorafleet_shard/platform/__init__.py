"""The hardware: the device, the collectives among shards and the CPU's threads."""
