"""The scratch memory that each back end needs beyond a step's activations. Like `sizes`, it loads no torch."""
