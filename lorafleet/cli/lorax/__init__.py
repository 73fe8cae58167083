"""`lorax-launcher`, which takes LoRAX's command line."""
