"""LoRAX's own routes."""
