"""`lorafleet batch`: runs a file of requests against a server."""

import argparse
from pathlib import Path

from lorafleet.cli import flags
from lorafleet_router.config import Settings, count
from lorafleet_router.errors import StartError


def add_parser(commands: flags.Commands) -> None:
    summary = "run a file in OpenAI's batch format against a server; run it again to resume"
    parser = commands.add_parser("batch", help=summary, description=summary)
    parser.set_defaults(run=run, model="", settings=flags.settings_named("api_key"))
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
    parser.add_argument(
        "--retry-failed",
        action="store_true",
        help="Also send the requests that failed before, and replace their results.",
    )
    parser.add_argument(
        "--fail-on-error",
        action="store_true",
        help="Exit with status 1 if any request has failed, once all have a result.",
    )


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    from lorafleet.cli import batch

    totals = batch.run(
        source=arguments.source,
        target=arguments.target,
        url=arguments.url,
        key=settings.api_key,
        concurrency=arguments.concurrency,
        retry_failed=arguments.retry_failed,
    )
    summary = f"{totals.succeeded:,} succeeded and {totals.failed:,} failed; the results are in {arguments.target}"
    print(summary, flush=True)
    if totals.failed and arguments.fail_on_error:
        raise StartError("some requests failed; their results say why, and --retry-failed sends them again")
