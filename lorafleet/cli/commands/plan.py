"""`lorafleet plan`: prints a server's memory budget without starting it."""

import argparse

from lorafleet.cli import flags
from lorafleet_router.config import Settings, count


def add_parser(commands: flags.Commands) -> None:
    summary = "print the memory budget that `serve` would have, from config.json alone"
    parser = flags.add_server_command(commands, "plan", summary)
    parser.set_defaults(run=run)
    flags.add_model(parser)
    parser.add_argument(
        "--rank", type=flags.argument_type(count), default=16, help="Count adapters of this rank. Default: 16."
    )
    flags.add_settings(parser)


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    from lorafleet.cli.plan import plan

    print(plan(settings, arguments.rank))
