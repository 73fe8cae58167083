"""The work of `lorafleet batch`: sends a file in OpenAI's batch format to a server, and writes each line's result."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from lorafleet.cli.batch.requests import check_is_json_lines, read_requests
from lorafleet.cli.batch.results import open_results
from lorafleet.cli.batch.runner import BatchRunner
from lorafleet_router.errors import StartError


@dataclass(frozen=True, kw_only=True)
class Totals:
    """How the input's requests came out, in this run or in earlier ones."""

    succeeded: int
    failed: int


def run(
    source: Path, target: Path, url: str, key: str | None, concurrency: int, *, retry_failed: bool = False
) -> Totals:
    """Sends the requests that have no result yet and, with `retry_failed`, those whose result is a failure."""
    try:
        if not source.is_file():
            raise StartError(f"IN {str(source)!r} is not a file")
        if target.exists() and target.samefile(source):
            raise StartError("IN and OUT are the same file")
        check_is_json_lines(source)
        with open_results(target) as results:
            # The input may be larger than memory, so it is read twice: once for its keys, and once to send.
            in_input = {request.resume_key for request in read_requests(source)}
            finished = in_input & results.succeeded.keys()
            if retry_failed:
                finished = {resume_key for resume_key in finished if results.succeeded[resume_key]}
            pending = (request for request in read_requests(source) if request.resume_key not in finished)
            with tqdm(total=len(in_input), initial=len(finished), unit="request") as progress:
                asyncio.run(BatchRunner(pending, results, progress).run(url, key, concurrency))
            if retry_failed:
                results.forget_mended_lines(in_input)
    except OSError as error:
        raise StartError(str(error)) from None
    except UnicodeDecodeError as error:
        raise StartError(f"IN begins as UTF-16, but is not: {error.reason}") from None
    succeeded = sum(results.succeeded.get(resume_key, False) for resume_key in in_input)
    return Totals(succeeded=succeeded, failed=len(in_input) - succeeded)
