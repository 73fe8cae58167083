"""`lorafleet serve`: serves a model and its adapters."""

import argparse

from lorafleet.cli import flags
from lorafleet_router.config import Settings


def add_parser(commands: flags.Commands) -> None:
    parser = flags.add_server_command(commands, "serve", "serve a model and its adapters")
    parser.set_defaults(run=run)
    flags.add_model(parser)
    flags.add_settings(parser)


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    from lorafleet.launch.launcher import launch

    launch(settings)
