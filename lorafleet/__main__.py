"""`python -m lorafleet` is the `lorafleet` command."""

from lorafleet.cli import main

main()
