"""The routes that turn text into tokens and back."""
