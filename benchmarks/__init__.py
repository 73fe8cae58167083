"""Measurements against the targets. `make bench` and `make bench-gpu` run them."""
