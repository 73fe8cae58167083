"""The work of `lorafleet batch`: sends a file in OpenAI's batch format to a server, and writes each line's result.

The output file is also the record of progress. A later run reads it, and skips the lines that have a result.
"""

import asyncio
import fcntl
import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import aiohttp
import tenacity
from tqdm import tqdm

from lorafleet.cli.remote import json_headers, server_url
from lorafleet_router.errors import StartError

ROUTES = ("/v1/chat/completions", "/v1/completions")
MAX_OUTAGE = 60  # seconds for which a request is retried while the server is away, before the run stops
BACKOFF = tenacity.wait_exponential(multiplier=0.25, max=8)  # seconds, before jitter
RESULT_PREFIX = b'{"id": "batch_req_'  # how each line of the output begins

Json = dict[str, Any]
ResumeKey = tuple[str, str | None]


@dataclass(frozen=True)
class BatchRequest:
    """One line of the input."""

    id: str  # made from the line's number
    custom_id: str | None
    fields: Json
    problem: str | None  # why the line cannot be sent

    @property
    def resume_key(self) -> ResumeKey:
        """A valid line is known by its custom_id alone, so that lines may be added or mended between runs."""
        return (self.id if self.problem else "", self.custom_id)


class NoResultError(StartError):
    """A request failed through no fault of its line. Nothing is recorded for it, so a later run sends it again."""

    def __init__(self, url: str, status: int | None, cause: str) -> None:
        super().__init__(f"{url} gave no answer ({cause}); the same command goes on from here")
        self.status = status  # None if no response arrived


def run(source: Path, target: Path, url: str, key: str | None, concurrency: int) -> str:
    """Returns a summary of all the results, those of earlier runs included."""
    try:
        if not source.is_file():
            raise StartError(f"IN {str(source)!r} is not a file")
        if target.exists() and target.samefile(source):
            raise StartError("IN and OUT are the same file")
        with target.open("a+b") as output:
            try:
                fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartError(f"another run is writing to {target}") from None
            finished = _read_results(output)
            # The input may be larger than memory, so it is read twice: once to count, and once to send.
            earlier = Counter(finished.get(request.resume_key) for request in read_requests(source))
            pending = (request for request in read_requests(source) if request.resume_key not in finished)
            with tqdm(total=earlier.total(), initial=earlier[True] + earlier[False], unit="request") as progress:
                runner = BatchRunner(pending, output, progress)
                asyncio.run(runner.run(url, key, concurrency))
    except OSError as error:
        raise StartError(str(error)) from None
    except UnicodeDecodeError as error:
        raise StartError(f"IN begins as UTF-16, but is not: {error.reason}") from None
    succeeded = earlier[True] + runner.succeeded
    failed = earlier[False] + runner.failed
    return f"{succeeded:,} succeeded and {failed:,} failed; the results are in {target}"


class BatchRunner:
    """Keeps a number of requests in flight, and appends each result to the output as soon as it arrives."""

    def __init__(self, requests: Iterator[BatchRequest], output: BinaryIO, progress: "tqdm[Any]") -> None:
        self.succeeded = 0
        self.failed = 0
        self._requests = requests  # one iterator, from which every worker takes its next request
        self._output = output
        self._progress = progress

    async def run(self, url: str, key: str | None, concurrency: int) -> None:
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30)
        base = server_url(url).removesuffix("/v1")
        async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=json_headers(key)) as session:
            workers = [asyncio.create_task(self._work(session, base)) for _ in range(concurrency)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.wait(workers)

    async def _work(self, session: aiohttp.ClientSession, url: str) -> None:
        for request in self._requests:
            if request.problem:
                error = {"code": "invalid_line", "message": request.problem}
                self._record(request, response=None, error=error)
            else:
                response = await self._send(session, url, request.fields)
                self._record(request, response=response, error=_error_of(response))

    def _record(self, request: BatchRequest, response: Json | None, error: Json | None) -> None:
        result = {"id": request.id, "custom_id": request.custom_id, "response": response, "error": error}
        # UTF-8 cannot hold a lone surrogate. Its backslash form is also its escape in JSON.
        self._output.write(json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._output.flush()
        if error is None:
            self.succeeded += 1
        else:
            self.failed += 1
        self._progress.update()

    async def _send(self, session: aiohttp.ClientSession, url: str, fields: Json) -> Json:
        """Retries for as long as the server is overloaded, and for MAX_OUTAGE seconds while it is away."""
        outage = 0.0  # the seconds of back-off since the last 429, which showed that the server was there

        def extend_outage(state: tenacity.RetryCallState) -> None:
            nonlocal outage
            error = state.outcome.exception() if state.outcome else None
            if isinstance(error, NoResultError) and error.status == 429:
                outage = 0
            else:
                outage += BACKOFF(state)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(self._is_transient),
            wait=lambda state: BACKOFF(state) * random.uniform(0.5, 1.5),
            before_sleep=extend_outage,
            stop=lambda _: outage > MAX_OUTAGE,
            reraise=True,
        )
        async for attempt in retrying:
            with attempt:
                response = await _post(session, url, fields, outage)
        return response

    def _is_transient(self, error: BaseException) -> bool:
        if not isinstance(error, NoResultError):
            return False
        if error.status in (None, 200):
            # There was no connection, or the answer was cut short. Before the first result, that suggests a wrong URL.
            return self.succeeded + self.failed > 0
        return error.status in (429, 502, 503, 504)


async def _post(session: aiohttp.ClientSession, url: str, fields: Json, outage: float) -> Json:
    """One attempt. Returns the `response` of the line's result, or raises NoResultError."""
    status = None
    try:
        async with session.post(url + fields["url"], json=fields["body"] | {"stream": False}) as response:
            status = response.status
            body = await response.json(content_type=None)
        error = None if status == 200 else body["error"]
        cause = f"status {status}: {error and error['message']}"
    except (aiohttp.ClientError, TimeoutError, ValueError, TypeError, KeyError) as failure:
        cause = f"status {status}" if status else str(failure) or repr(failure)
        raise NoResultError(url, status, cause) from None
    if body is None or not _is_result(status, error, outage):
        raise NoResultError(url, status, cause)
    return {"status_code": status, "request_id": response.headers.get("x-request-id"), "body": body}


def _is_result(status: int, error: Json | None, outage: float) -> bool:
    """Whether a response is about its own line, and not about the server or the key."""
    if status in (200, 400, 413, 500):
        return True
    # A 404 or a 503 that names a field is about this line's adapter. That of a 503 may yet load, so it gets some time.
    if not (error and error.get("param")):
        return False
    return status != 503 or outage > MAX_OUTAGE / 4


def _error_of(response: Json) -> Json | None:
    if response["status_code"] == 200:
        return None
    error = response["body"]["error"]
    return {"code": error.get("code") or error.get("type"), "message": error.get("message")}


def _read_results(output: BinaryIO) -> dict[ResumeKey, bool]:
    """Whether each result so far is a success. A last line that an interruption cut short is removed."""
    finished = {}
    output.seek(0)
    end = 0  # of the last whole line
    for number, line in enumerate(output, 1):
        if not line.endswith(b"\n") and RESULT_PREFIX.startswith(line[: len(RESULT_PREFIX)]):
            output.truncate(end)
            break
        end += len(line)
        if not line.strip():
            continue
        try:
            result = json.loads(line)
            resume_key = ("" if result["response"] else result["id"], result["custom_id"])
            finished[resume_key] = result["error"] is None
        except (ValueError, TypeError, KeyError):
            raise StartError(f"line {number} of {output.name} is not a batch's result; name another OUT") from None
    return finished


def read_requests(source: Path) -> Iterator[BatchRequest]:
    """One for each line that is not blank. A line that cannot be sent has a `problem`, and spoils no other."""
    with source.open("rb") as file:
        # Three bytes hold a byte order mark. Given more, `json` would also guess from zero bytes, and so one damaged
        # line at the top could make it misread the whole file.
        encoding = json.detect_encoding(file.read(3))
    custom_ids: set[str | None] = set()
    # Bytes that are not UTF-8 pass as surrogates, and fail only when their own line is encoded again.
    with source.open(encoding=encoding, errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                fields = json.loads(line.encode())
                problem = _find_problem(fields, custom_ids)
            except (ValueError, RecursionError) as error:
                fields = {}
                problem = f"it is not valid JSON: {error}"
            custom_id = _custom_id(fields)
            if problem:
                problem = f"line {number}: {problem}"
            else:
                custom_ids.add(custom_id)
            yield BatchRequest(id=f"batch_req_{number}", custom_id=custom_id, fields=fields, problem=problem)


def _custom_id(fields: Any) -> str | None:
    custom_id = fields.get("custom_id") if isinstance(fields, dict) else None
    return custom_id if isinstance(custom_id, str) else None


def _find_problem(fields: Any, earlier_ids: set[str | None]) -> str | None:
    if _custom_id(fields) is None:
        return "it must be an object with a text as custom_id"
    if fields["custom_id"] in earlier_ids:
        return "an earlier line has the same custom_id"
    if str(fields.get("method", "POST")).upper() != "POST" or fields.get("url") not in ROUTES:
        return f"method must be POST, and url {' or '.join(ROUTES)}"
    if not isinstance(fields.get("body"), dict):
        return "body must be an object"
    return None
