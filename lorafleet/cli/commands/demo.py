"""`lorafleet demo`: trains three small adapters, and serves them."""

import argparse

from lorafleet.cli import flags
from lorafleet_router.config import Settings

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_parser(commands: flags.Commands) -> None:
    summary = "train three small adapters, serve them, and ask each the same question"
    parser = flags.add_server_command(commands, "demo", summary)
    parser.set_defaults(run=run, model=DEMO_MODEL)
    flags.add_settings(parser)


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    from lorafleet.cli.demo import demo

    demo(settings)
