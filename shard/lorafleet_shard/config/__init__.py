"""What is known of a model without its weights: its family, shapes, shares and sizes. It loads no torch."""
