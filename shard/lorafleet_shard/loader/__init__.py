"""The loader process: it fetches PEFT adapters from their sources, validates them and writes packed files."""
