"""`lorafleet shard`: runs shards on this machine, for a router on another."""

import argparse

from lorafleet.cli import flags
from lorafleet_router.config import Settings

SHARD_PORT = 9000
# The settings that this command has, each with its help if that differs from `serve`'s. The router sends the others.
SHARD_SETTINGS = {
    "host": "The address to listen on; 0.0.0.0 lets other machines in. Default: 127.0.0.1.",
    "port": f"The port for the router's --shard-address. Default: {SHARD_PORT}.",
    "num_shard": "How many shards to run on this machine, one for each GPU. Default: 1.",
    "shard_secret": None,
    "device": "cpu or cuda. Default: what the router has.",
    "load_format": "With dummy, no weights are downloaded; the router needs it too.",
    "drain_timeout": "How long SIGTERM waits for the router to let go. Default: 25.",
    "cache_dir": None,
    "kernel_cache": None,
    "log_format": None,
}


def add_parser(commands: flags.Commands) -> None:
    parser = flags.add_server_command(commands, "shard", "run shards on this machine, for a router elsewhere")
    settings = flags.settings_named(*SHARD_SETTINGS)
    parser.set_defaults(run=run, settings=settings, setting_defaults={"port": SHARD_PORT})
    flags.add_model(parser)
    for setting in settings:
        flags.add_setting(parser, setting, SHARD_SETTINGS[setting.name] or flags.describe(setting))


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    from lorafleet.cli.shard import serve

    serve(settings)
