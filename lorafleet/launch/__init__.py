"""Puts a server together: the model's folder, its tokenizer and the processes."""
