"""The operator's routes for adapters."""
