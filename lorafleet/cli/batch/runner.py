"""Sends a batch's requests to a server, and retries them while it is overloaded or away."""

import asyncio
import random
from collections.abc import Iterator
from typing import Any

import aiohttp
import tenacity
from tqdm import tqdm

from lorafleet.cli.batch.requests import BatchRequest, Json
from lorafleet.cli.batch.results import ResultFile
from lorafleet.cli.remote import json_headers, server_url
from lorafleet_router.errors import StartError

MAX_OUTAGE = 60  # seconds for which a request is retried while the server is away, before the run stops
BACKOFF = tenacity.wait_exponential(multiplier=0.25, max=8)  # seconds, before jitter


class NoResultError(StartError):
    """A request failed through no fault of its line. Nothing is recorded for it, so a later run sends it again."""

    def __init__(self, url: str, status: int | None, cause: str) -> None:
        super().__init__(f"{url} gave no answer ({cause}); the same command goes on from here")
        self.status = status  # None if no response arrived


class BatchRunner:
    """Keeps a number of requests in flight, and appends each result to the output as soon as it arrives."""

    def __init__(self, requests: Iterator[BatchRequest], results: ResultFile, progress: "tqdm[Any]") -> None:
        self._requests = requests  # one iterator, from which every worker takes its next request
        self._results = results
        self._has_recorded = False  # in this run
        self._progress = progress

    async def run(self, url: str, key: str | None, concurrency: int) -> None:
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30)
        base = server_url(url)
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
        self._results.append(request, response, error)
        self._has_recorded = True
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
            return self._has_recorded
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
