"""One step, from its message to its result: the input batch, the forward pass and sampling."""
