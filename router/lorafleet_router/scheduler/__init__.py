"""Decides what runs in each step (continuous batching). It does no I/O; core.py opens with its rules."""
