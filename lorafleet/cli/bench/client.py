"""Sends a workload's requests, and notes when each chunk of each answer arrives."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from lorafleet.cli.bench.workload import BenchRequest
from lorafleet.cli.remote import json_headers, server_url
from lorafleet_router.errors import StartError


class PromptTokensDetails(msgspec.Struct):
    """The part of `Usage` that says how much of the prompt the prefix cache supplied."""

    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    """The server's own token counts. Servers differ in which they report."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptTokensDetails | None = None


class Choice(msgspec.Struct):
    """What a chunk adds to an answer: `text` for a completion, and `delta` for a chat."""

    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class Chunk(msgspec.Struct):
    """One server-sent event of an OpenAI stream, with only the fields that are measured."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class ModelCard(msgspec.Struct):
    """One entry of `/v1/models`. An adapter has its base model as `parent`."""

    id: str
    parent: str | None = None


class ModelList(msgspec.Struct):
    """The answer of `/v1/models`."""

    data: list[ModelCard]


CHUNK_DECODER = msgspec.json.Decoder(Chunk)
FAILURE_REASONS = ("abort", "error")  # the finish reasons with which vLLM and SGLang report a failure


@dataclass
class RequestResult:
    """How one request went. Times are in seconds, from `time.perf_counter`."""

    began: float  # when it was due, so that a wait under the limit on concurrency counts against the server
    ended: float = 0
    chunks: list[float] = field(default_factory=list)  # when each chunk with a token arrived
    usage: Usage | None = None
    finish_reason: str | None = None
    cause: str | None = None  # the kind of failure, by which the report groups them; None for a success
    detail: str = ""  # the failure's own message

    def fail(self, cause: str, detail: str) -> None:
        self.cause = cause
        self.detail = detail

    @property
    def tokens(self) -> int:
        """The output tokens. If the server does not count them, each chunk counts as one."""
        return self.reported_tokens or len(self.chunks)

    @property
    def reported_tokens(self) -> int | None:
        return self.usage.completion_tokens if self.usage else None


@dataclass(frozen=True)
class Target:
    """The server to measure. `timeout` is in seconds, for each request."""

    url: str
    key: str | None = None
    timeout: float = 600

    async def models(self) -> list[ModelCard]:
        try:
            async with self._session() as session, session.get(self._address("/v1/models")) as response:
                if response.status != 200:
                    raise StartError(f"{response.url} answered {response.status}: {await _explanation(response)!r}")
                return msgspec.json.decode(await response.read(), type=ModelList).data
        except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
            cause = str(error) or type(error).__name__
            message = f"no list of models from {self._address('/v1/models')} ({cause}); is the server running there?"
            raise StartError(message) from None

    async def send(
        self, requests: Sequence[BenchRequest], concurrency: int, on_done: Callable[[], Any] = lambda: None
    ) -> list[RequestResult]:
        """Returns one result for each request, whatever happens to it."""
        in_flight = asyncio.Semaphore(concurrency)
        tasks = []

        def release(_: object) -> None:
            in_flight.release()
            on_done()

        async with self._session() as session:
            start = time.perf_counter()
            for request in requests:
                if request.due is not None:
                    await _sleep_until(start + request.due)
                await in_flight.acquire()
                began = time.perf_counter() if request.due is None else start + request.due
                task = asyncio.create_task(self._post(session, request, began))
                task.add_done_callback(release)
                tasks.append(task)
            return await asyncio.gather(*tasks)

    async def _post(self, session: aiohttp.ClientSession, request: BenchRequest, began: float) -> RequestResult:
        """Never retries, since a failure is part of what is measured."""
        result = RequestResult(began)
        try:
            async with session.post(self._address(request.route), data=request.body) as response:
                if response.status == 200:
                    await _read_stream(response, result)
                else:
                    result.fail(f"HTTP {response.status}", await _explanation(response))
        except TimeoutError:
            result.fail("timeout", f"no end within {self.timeout:g} s")
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            result.fail("bad chunk", str(error))
        except aiohttp.ClientPayloadError as error:
            result.fail("cut off", str(error))
        except (aiohttp.ClientError, OSError, ValueError) as error:  # the last is for a URL or key that cannot be sent
            result.fail("connection", str(error))
        result.ended = time.perf_counter()
        return result

    def _session(self) -> aiohttp.ClientSession:
        headers = json_headers(self.key)
        timeout = aiohttp.ClientTimeout(total=self.timeout)
        return aiohttp.ClientSession(headers=headers, timeout=timeout, connector=aiohttp.TCPConnector(limit=0))

    def _address(self, route: str) -> str:
        return server_url(self.url) + route


async def _sleep_until(moment: float) -> None:
    """The event loop rounds timers to a millisecond, so one sleep may end too early."""
    while (remaining := moment - time.perf_counter()) > 0:
        await asyncio.sleep(remaining)


async def _read_stream(response: aiohttp.ClientResponse, result: RequestResult) -> None:
    """Reads server-sent events, and notes in `result` when each token arrived."""
    rest = b""  # the start of a line whose end has not arrived
    blank_end = None  # when a chunk arrived that has the finish reason but no text
    async for data in response.content.iter_any():
        now = time.perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            payload = line.removeprefix(b"data:").strip()
            if payload == b"[DONE]":
                continue
            chunk = CHUNK_DECODER.decode(payload)
            if chunk.error:
                result.fail("error in stream", _message(chunk.error))
                return
            result.usage = chunk.usage or result.usage
            for choice in chunk.choices or ():
                if result.finish_reason:  # some servers put a blank choice beside the usage
                    continue
                result.finish_reason = choice.finish_reason
                if _has_tokens(choice):
                    result.chunks.append(now)
                elif result.finish_reason:
                    blank_end = now
    # That chunk may be a last token with no text, or may only close the answer. The server's count tells which.
    if blank_end and len(result.chunks) < (result.reported_tokens or 1):
        result.chunks.append(blank_end)
    if not result.finish_reason:
        result.fail("cut off", "the answer ended with no finish_reason")
    elif result.finish_reason in FAILURE_REASONS:
        result.fail("error in stream", f"the finish_reason is {result.finish_reason}")


def _has_tokens(choice: Choice) -> bool:
    """An empty chunk counts, since a token may be half a character, unless it only opens or closes the answer."""
    delta = choice.delta or {}
    if choice.text or any(value for name, value in delta.items() if name != "role"):  # reasoning counts too
        return True
    return not (choice.finish_reason or delta.get("role"))


async def _explanation(response: aiohttp.ClientResponse) -> str:
    """The message of a response that is an error, whether or not it is in OpenAI's format."""
    data = await response.read()
    try:
        return _message(CHUNK_DECODER.decode(data).error or data.decode())
    except (msgspec.DecodeError, UnicodeDecodeError):
        return _message(data.decode(errors="replace"))


def _message(error: Any) -> str:
    message = error.get("message", error) if isinstance(error, dict) else error
    return str(message)[:300]
