"""`python -m lorafleet.lorax_launcher` is the `lorax-launcher` command."""

from lorafleet.cli.lorax.launcher import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
