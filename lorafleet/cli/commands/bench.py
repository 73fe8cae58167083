"""`lorafleet bench`: measures a server under load, or writes random adapters to measure it with."""

import argparse
from pathlib import Path
from typing import Any

from lorafleet.cli.flags import DEFAULT_URL, Commands, Parse, argument_type, settings_named
from lorafleet_router import config

COUNT = argument_type(config.count)
WHOLE = argument_type(config.number(int, 0, 2**30, "a whole number"))
POSITIVE = argument_type(config.number(float, 1e-6, 1e9, "a number above 0"))
TEMPERATURE = argument_type(config.number(float, 0, 2, "a number from 0 to 2"))
PROBABILITY = argument_type(config.number(float, 1e-6, 1, "a number above 0, and at most 1"))


def add_parser(commands: Commands) -> None:
    summary = "measure any OpenAI-compatible server under load"
    parser = commands.add_parser("bench", help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run, model="", settings=settings_named("api_key"))

    group = parser.add_argument_group("server")
    _add(group, "--url", "URL", str, "The server, with or without /v1.", default=DEFAULT_URL)
    _add(group, "--api-key", "KEY", str, "Default: LORAFLEET_API_KEY.")
    _add(group, "--base", "NAME", str, "The base model. Default: the first in /v1/models with no parent.")
    _add(group, "--timeout", "S", POSITIVE, "A request that takes longer has failed.", default=600)

    group = parser.add_argument_group("adapters")
    text = "How many adapters share the traffic; 0 is the base alone. Each number is one run. Default: all."
    _add(group, "--adapters", "N", WHOLE, text, nargs="+")
    _add(group, "--names", "NAME", str, "The adapters. Default: those in /v1/models with a parent.", nargs="+")
    text = "How a request picks its adapter."
    _add(group, "--choice", None, str.lower, text, default="uniform", choices=("uniform", "zipf", "turns"))
    text = "The nth adapter's share is proportional to n to the power of -X."
    _add(group, "--zipf-exponent", "X", POSITIVE, text, default=1)

    group = parser.add_argument_group("arrivals")
    _add(group, "--requests", "N", COUNT, "Measured requests in each run.", default=256)
    _add(group, "--concurrency", "N", COUNT, "The most requests open at once. Default: 32, or no limit with --rate.")
    _add(group, "--rate", "R", POSITIVE, "Poisson arrivals per second. Default: a new request whenever one ends.")
    _add(group, "--warmup", "N", WHOLE, "Unmeasured one-token requests, in turns. Default: one for each adapter.")
    _add(group, "--seed", "N", WHOLE, "Fixes arrivals, adapters and conversations, but not random prompts.", default=0)

    group = parser.add_argument_group("lengths")
    _add(group, "--prompt-tokens", "N", COUNT, "The length of a random prompt.", default=512)
    _add(group, "--output-tokens", "N", COUNT, "Default: 128, or the length of the --dataset's answer.")
    _add(group, "--vocab", "N", COUNT, "Random prompts have token ids below this.", default=10_000)
    text = (
        "Prompts from ShareGPT-style conversations, as JSON or JSON Lines. "
        "Each run puts a number of its own before them, so that no earlier run has them cached."
    )
    _add(group, "--dataset", "FILE", Path, text)
    group.add_argument("--chat", action="store_true", help="Send the --dataset's prompts as chats, not as completions.")

    group = parser.add_argument_group("sampling")
    _add(group, "--temperature", "T", TEMPERATURE, "0 is greedy.", default=0)
    text = "Sample among the likeliest tokens that have this much probability together."
    _add(group, "--top-p", "P", PROBABILITY, text, default=1)

    group = parser.add_argument_group("report")
    _add(group, "--json", "FILE", Path, "Also write the figures as JSON.")
    _add(group, "--plot", "FILE", Path, "Also draw them, as SVG, PNG or PDF. Needs lorafleet[plot].")

    _add_write_adapters(parser.add_subparsers(dest="action"))


def run(settings: config.Settings, arguments: argparse.Namespace) -> None:
    if arguments.action == "write-adapters":
        from lorafleet.cli.bench.random_adapters import write_adapters

        folder = arguments.folder.expanduser()
        names = write_adapters(
            arguments.model, folder, arguments.count, arguments.rank, arguments.weight_files, arguments.experts
        )
        print(f"Wrote {names[0]} to {names[-1]} in {arguments.folder}")
    else:
        from lorafleet.cli.bench.command import bench

        bench(arguments, settings.api_key)


def _add_write_adapters(actions: Commands) -> None:
    summary = "write PEFT adapters with random bfloat16 weights on all of a model's projections"
    parser = actions.add_parser("write-adapters", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL", help="a folder, or an id on the Hugging Face Hub")
    parser.add_argument("folder", metavar="DIR", type=Path, help="where random-0000/, random-0001/ and so on go")
    _add(parser, "--count", "N", COUNT, "How many.", default=8)
    _add(parser, "--rank", "N", COUNT, "Their rank.", default=16)
    text = "To save disk space, write only N weight files; the others link to them and differ in lora_alpha."
    _add(parser, "--weight-files", "N", COUNT, text)
    parser.add_argument("--experts", action="store_true", help="Put LoRA on the model's routed experts too.")


def _add(
    group: argparse._ActionsContainer, flag: str, metavar: str | None, parse: Parse, text: str, **more: Any
) -> None:
    """Adds a flag, whose help ends with its default if it has one."""
    if "default" in more:
        text += " Default: %(default)s."
    group.add_argument(flag, metavar=metavar, type=parse, help=text, **more)
