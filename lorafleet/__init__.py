"""Serve thousands of LoRA adapters on one base model, behind one endpoint."""
