"""What is known of a model without its weights: its family, layers, partitions and sizes. It loads no torch."""
