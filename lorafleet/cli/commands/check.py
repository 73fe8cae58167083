"""`lorafleet check`: says whether an adapter can be served, and whether it answers as it does in PEFT."""

import argparse

from lorafleet.cli import flags
from lorafleet_router.config import Settings


def add_parser(commands: flags.Commands) -> None:
    summary = "say whether an adapter can be served, and compare its answers with PEFT's"
    parser = flags.add_server_command(commands, "check", summary)
    parser.set_defaults(run=run)
    flags.add_model(parser)
    parser.add_argument("adapter", metavar="ADAPTER", help="the adapter's folder")
    flags.add_settings(parser)


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    from lorafleet.cli.check import check

    check(settings, arguments.adapter)
