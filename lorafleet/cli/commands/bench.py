"""The flags of `lorafleet bench`. This module loads nothing slow, because every command's `--help` needs it."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lorafleet_router import config

Parse = Callable[[str], Any]


def add_options(parser: argparse.ArgumentParser, explained: Callable[[Parse], Parse]) -> None:
    count = explained(config.count)
    whole = explained(config.number(int, 0, 2**30, "a whole number"))
    positive = explained(config.number(float, 1e-6, 1e9, "a number above 0"))
    parser.set_defaults(model="")
    parser.allow_abbrev = False

    def group(add: Callable[..., Any]) -> Callable[..., None]:
        def option(flag: str, metavar: str | None, kind: Parse, default: Any, text: str, **more: Any) -> None:
            ending = "" if default is None else " Default: %(default)s."
            add(flag, metavar=metavar, type=kind, default=default, help=text + ending, **more)

        return option

    option = group(parser.add_argument_group("server").add_argument)
    option("--url", "URL", str, "http://127.0.0.1:8000", "The server, with or without /v1.")
    option("--api-key", "KEY", str, None, "Default: LORAFLEET_API_KEY.")
    option("--base", "NAME", str, None, "The base model. Default: the first in /v1/models with no parent.")
    option("--timeout", "S", positive, 600, "A request that takes longer has failed.")

    option = group(parser.add_argument_group("adapters").add_argument)
    text = "How many adapters share the traffic; 0 is the base alone. Each number is one run. Default: all."
    option("--adapters", "N", whole, None, text, nargs="+")
    option("--names", "NAME", str, None, "The adapters. Default: those in /v1/models with a parent.", nargs="+")
    text = "How a request picks its adapter."
    option("--choice", None, str.lower, "uniform", text, choices=("uniform", "zipf", "turns"))
    option("--zipf-exponent", "X", positive, 1, "The nth adapter's share is proportional to n to the power of -X.")

    option = group(parser.add_argument_group("arrivals").add_argument)
    option("--requests", "N", count, 256, "Measured requests in each run.")
    option("--concurrency", "N", count, None, "The most requests open at once. Default: 32, or no limit with --rate.")
    option("--rate", "R", positive, None, "Poisson arrivals per second. Default: a new request whenever one ends.")
    option("--warmup", "N", whole, None, "Unmeasured one-token requests, in turns. Default: one for each adapter.")
    option("--seed", "N", whole, 0, "Fixes arrivals, adapters and conversations, but not random prompts.")

    add = parser.add_argument_group("lengths").add_argument
    option = group(add)
    option("--prompt-tokens", "N", count, 512, "The length of a random prompt.")
    option("--output-tokens", "N", count, None, "Default: 128, or the length of the --dataset's answer.")
    option("--vocab", "N", count, 10_000, "Random prompts have token ids below this.")
    text = "Prompts from ShareGPT-style conversations, as JSON or JSON Lines. "
    text += "Each run puts a number of its own before them, so that no earlier run has them cached."
    option("--dataset", "FILE", Path, None, text)
    add("--chat", action="store_true", help="Send the --dataset's prompts as chats, not as completions.")

    option = group(parser.add_argument_group("sampling").add_argument)
    temperature = explained(config.number(float, 0, 2, "a number from 0 to 2"))
    share = explained(config.number(float, 1e-6, 1, "a number above 0, and at most 1"))
    option("--temperature", "T", temperature, 0, "0 is greedy.")
    option("--top-p", "P", share, 1, "Sample among the likeliest tokens that have this much probability together.")

    option = group(parser.add_argument_group("report").add_argument)
    option("--json", "FILE", Path, None, "Also write the figures as JSON.")
    option("--plot", "FILE", Path, None, "Also draw them, as SVG, PNG or PDF. Needs lorafleet[plot].")

    text = "write PEFT adapters with random bfloat16 weights on all of a model's projections"
    writer = parser.add_subparsers(dest="action").add_parser("write-adapters", help=text, description=text)
    writer.add_argument("model", metavar="MODEL", help="a folder, or an id on the Hugging Face Hub")
    writer.add_argument("folder", metavar="DIR", type=Path, help="where random-0000/, random-0001/ and so on go")
    option = group(writer.add_argument)
    option("--count", "N", count, 8, "How many.")
    option("--rank", "N", count, 16, "Their rank.")
    text = "To save disk space, write only N weight files; the others link to them and differ in lora_alpha."
    option("--weight-files", "N", count, None, text)
