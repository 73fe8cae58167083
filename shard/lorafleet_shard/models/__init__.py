"""One decoder, and the torch-free descriptions that turn it into each family."""
