"""The CPU back end: batched PyTorch."""
