"""A group of shards: its start, its memory budget, its steps, and its restart after a failure."""
