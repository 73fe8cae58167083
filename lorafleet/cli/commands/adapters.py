"""`lorafleet adapters`: lists, loads, unloads or pins the adapters of a running server."""

import argparse

from lorafleet.cli import flags
from lorafleet_router.config import Settings


def add_parser(commands: flags.Commands) -> None:
    parser = commands.add_parser("adapters", help="list, load, unload or pin the adapters of a running server")
    parser.set_defaults(run=run, model="", settings=flags.settings_named("admin_key"), name=None, path=None)
    actions = parser.add_subparsers(dest="action", required=True)
    for name in ("list", "load", "unload", "pin", "unpin"):
        action = actions.add_parser(name)
        flags.add_url(action)
        action.add_argument("--admin-key", metavar="KEY", help="Default: LORAFLEET_ADMIN_KEY")
        if name != "list":
            action.add_argument("name", metavar="NAME")
        if name == "load":
            action.add_argument("path", metavar="PATH", nargs="?", help="what NAME stands for, inside an --adapter-dir")


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    from lorafleet.cli import adapters

    print(adapters.run(arguments.url, settings.admin_key, arguments.action, arguments.name, arguments.path))
