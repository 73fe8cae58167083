"""The `lorafleet` command. Each subcommand imports what it needs, so that `--help` is quick."""

import argparse
import dataclasses
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from lorafleet.cli.commands.bench import add_options
from lorafleet_router import version
from lorafleet_router.config import Settings, count, filled, flag
from lorafleet_router.errors import StartError

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = [field for field in dataclasses.fields(Settings) if field.metadata]

SHARD_PORT = 9000
# The settings that `lorafleet shard` has, with their meaning there if it differs. The router sends the others.
SHARD_SETTINGS = {
    "host": "The address to listen on; 0.0.0.0 lets other machines in. Default: 127.0.0.1.",
    "port": f"The port for the router's --shard-address. Default: {SHARD_PORT}.",
    "num_shard": "How many shards to run on this machine, one for each GPU. Default: 1.",
    "shard_secret": "",
    "device": "cpu or cuda. Default: what the router has.",
    "load_format": "With dummy, no weights are downloaded; the router needs it too.",
    "drain_timeout": "How long SIGTERM waits for the router to let go. Default: 25.",
    "cache_dir": "",
    "kernel_cache": "",
    "log_format": "",
}


def main() -> NoReturn:
    run_and_exit(partial(_run, *parse(sys.argv[1:], os.environ)))


def run_and_exit(work: Callable[[], None]) -> NoReturn:
    status = 0
    try:
        work()
    except StartError as error:
        logging.shutdown()
        print(f"Error: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = 130
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)  # a normal exit would wait for threads, and a download's cannot be interrupted


def _run(command: str, settings: Settings, arguments: argparse.Namespace) -> None:
    if command == "plan":
        from lorafleet.cli.plan import plan

        print(plan(settings, arguments.rank))
    elif command == "check":
        from lorafleet.cli.check import check

        check(settings, arguments.adapter)
    elif command == "adapters":
        from lorafleet.cli.adapters import run

        print(run(arguments.url, settings.admin_key, arguments.action, arguments.name, arguments.path))
    elif command == "batch":
        from lorafleet.cli import batch

        print(batch.run(arguments.source, arguments.target, arguments.url, settings.api_key, arguments.concurrency))
    elif command == "bench":
        from lorafleet.cli.bench.command import bench

        bench(arguments, settings.api_key)
    elif command == "shard":
        from lorafleet.cli import shard as machine

        machine.serve(settings)
    elif command == "demo":
        from lorafleet.cli.demo import demo

        demo(settings)
    else:
        from lorafleet.launch.launcher import launch

        launch(settings)


def parse(argv: Sequence[str], environment: Mapping[str, str]) -> tuple[str, Settings, argparse.Namespace]:
    parser = _parser()
    arguments = parser.parse_args(argv)
    values: dict[str, Any] = {"port": SHARD_PORT} if arguments.command == "shard" else {}
    for field in _settings_of(arguments.command):
        value = getattr(arguments, field.name, None)
        variable = f"LORAFLEET_{field.name.upper()}"
        text = environment.get(variable, "").strip()
        if value is None and (text or (variable in environment and field.metadata["parse"] is filled)):
            read = _explained(field.metadata["parse"])
            try:
                value = [read(item.strip()) for item in text.split(",")] if field.default == () else read(text)
            except argparse.ArgumentTypeError as error:
                parser.error(f"{variable}: {error}")
        if value is not None:
            values[field.name] = tuple(value) if field.default == () else value
    return arguments.command, Settings(arguments.model, **values), arguments


def describe(field: "dataclasses.Field[Any]") -> str:
    """A setting's text, for `--help` and for the reference page."""
    ending = " Repeatable." if field.default == () else "" if field.default is None else f" Default: `{field.default}`."
    return f"{field.metadata['help']}{ending}"


def _settings_of(command: str) -> "list[dataclasses.Field[Any]]":
    return [field for field in SETTINGS if command != "shard" or field.name in SHARD_SETTINGS]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lorafleet", description="Serve many LoRA adapters on one base model.")
    parser.add_argument("--version", action="version", version=version())
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in (
        ("serve", "serve a model and its adapters"),
        ("shard", "run shards on this machine, for a router elsewhere"),
        ("plan", "print the memory budget that `serve` would have, from config.json alone"),
        ("check", "say whether an adapter can be served, and compare its answers with PEFT's"),
        ("demo", "train three small adapters, serve them, and ask each the same question"),
    ):
        epilog = "Each flag also reads LORAFLEET_<FLAG> from the environment, such as LORAFLEET_PORT."
        command = commands.add_parser(name, help=text, description=text, epilog=epilog, allow_abbrev=False)
        if name == "demo":
            command.set_defaults(model=DEMO_MODEL)
        else:
            command.add_argument("model", metavar="MODEL", help="a folder, or id[@revision] on the Hugging Face Hub")
        if name == "check":
            command.add_argument("adapter", metavar="ADAPTER", help="the adapter's folder")
        if name == "plan":
            command.add_argument(
                "--rank", type=_explained(count), default=16, help="Count adapters of this rank. Default: 16."
            )
        for field in _settings_of(name):
            text = (name == "shard" and SHARD_SETTINGS[field.name]) or describe(field)
            many: dict[str, Any] = {}
            if field.default == ():  # vLLM takes several NAME=PATH after one flag
                many = {"action": "extend", "nargs": "+" if field.name == "lora_modules" else 1}
            command.add_argument(
                flag(field.name),
                type=_explained(field.metadata["parse"]),
                metavar=field.metadata["metavar"],
                help=text.replace("`", "").replace("%", "%%"),
                **many,
            )
    _add_adapters(commands.add_parser("adapters", help="list, load, unload or pin the adapters of a running server"))
    text = "run a file in OpenAI's batch format against a server; run it again to resume"
    _add_batch(commands.add_parser("batch", help=text, description=text))
    text = "measure any OpenAI-compatible server under load"
    add_options(commands.add_parser("bench", help=text, description=text), _explained)
    return parser


def _add_adapters(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(model="", name=None, path=None)
    actions = parser.add_subparsers(dest="action", required=True)
    for name in ("list", "load", "unload", "pin", "unpin"):
        action = actions.add_parser(name)
        action.add_argument("--url", default="http://127.0.0.1:8000", help="The server. Default: %(default)s")
        action.add_argument("--admin-key", metavar="KEY", help="Default: LORAFLEET_ADMIN_KEY")
        if name != "list":
            action.add_argument("name", metavar="NAME")
        if name == "load":
            action.add_argument("path", metavar="PATH", nargs="?", help="what NAME stands for, inside an --adapter-dir")


def _add_batch(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(model="")
    parser.add_argument("source", metavar="IN", type=Path, help="a request on each line")
    parser.add_argument(
        "target", metavar="OUT", type=Path, help="gets a result for each, in the order that they finish"
    )
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="The server. Default: %(default)s")
    parser.add_argument("--api-key", metavar="KEY", help="Default: LORAFLEET_API_KEY")
    text = "Requests in flight. Default: %(default)s"
    parser.add_argument("--concurrency", metavar="N", type=_explained(count), default=256, help=text)


def _explained(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse hides the message of a ValueError."""

    def read(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None

    return read
