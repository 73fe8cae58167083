"""Adapters as the kernels read them: their weights, their packed files and the pool on the device."""
