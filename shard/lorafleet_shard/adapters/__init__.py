"""The way of an adapter: source, PEFT reader, packed file, device pool."""
