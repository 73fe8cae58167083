"""`lorafleet batch`: runs a file of requests against a server."""

import argparse
from pathlib import Path

from lorafleet.cli import flags
from lorafleet_router.config import Settings, count


def add_parser(commands: flags.Commands) -> None:
    summary = "run a file in OpenAI's batch format against a server; run it again to resume"
    parser = commands.add_parser("batch", help=summary, description=summary)
    parser.set_defaults(run=run, model="")
    parser.add_argument("source", metavar="IN", type=Path, help="a request on each line")
    parser.add_argument(
        "target", metavar="OUT", type=Path, help="gets a result for each, in the order that they finish"
    )
    flags.add_url(parser)
    parser.add_argument("--api-key", metavar="KEY", help="Default: LORAFLEET_API_KEY")
    parser.add_argument(
        "--concurrency",
        metavar="N",
        type=flags.argument_type(count),
        default=256,
        help="Requests in flight. Default: %(default)s",
    )


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    from lorafleet.cli import batch

    print(batch.run(arguments.source, arguments.target, arguments.url, settings.api_key, arguments.concurrency))
