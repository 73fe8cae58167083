"""Sends a workload's calls, and notes when each chunk of each answer arrives."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from lorafleet.cli.bench.workload import Call
from lorafleet.cli.remote import json_headers, server_url
from lorafleet_router.errors import StartError


class Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: Details | None = None


class Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class Chunk(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class Model(msgspec.Struct):
    id: str
    parent: str | None = None


class Models(msgspec.Struct):
    data: list[Model]


CHUNK = msgspec.json.Decoder(Chunk)
GIVEN_UP = ("abort", "error")  # finish reasons with which vLLM and SGLang report a failure


@dataclass
class Outcome:
    began: float  # when it was due, so that waiting for a turn counts against the server
    ended: float = 0
    chunks: list[float] = field(default_factory=list)
    usage: Usage | None = None
    finish: str | None = None  # the server's finish_reason
    cause: str | None = None  # of its failure
    detail: str = ""

    @property
    def tokens(self) -> int:
        return self.reported_tokens or len(self.chunks)

    @property
    def reported_tokens(self) -> int | None:
        return self.usage.completion_tokens if self.usage else None


@dataclass(frozen=True)
class Target:
    url: str
    key: str | None = None
    timeout: float = 600

    async def models(self) -> list[Model]:
        try:
            async with self._session() as session, session.get(self._address("/v1/models")) as response:
                if response.status != 200:
                    raise StartError(f"{response.url} answered {response.status}: {await _explanation(response)!r}")
                return msgspec.json.decode(await response.read(), type=Models).data
        except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
            raise StartError(f"no list of models from {self._address('/v1/models')}: {error!r}") from None

    async def send(self, calls: Sequence[Call], concurrency: int, done: Callable[[], Any] = bool) -> list[Outcome]:
        """There is one outcome for each call, whatever happens to it."""
        room = asyncio.Semaphore(concurrency)
        tasks = []

        def leave(_: object) -> None:
            room.release()
            done()

        async with self._session() as session:
            start = time.perf_counter()
            for call in calls:
                if call.due is not None:
                    while (early := start + call.due - time.perf_counter()) > 0:  # timers round to a millisecond
                        await asyncio.sleep(early)
                await room.acquire()
                outcome = Outcome(time.perf_counter() if call.due is None else start + call.due)
                tasks.append(asyncio.create_task(self._call(session, call, outcome)))
                tasks[-1].add_done_callback(leave)
            return await asyncio.gather(*tasks)

    async def _call(self, session: aiohttp.ClientSession, call: Call, outcome: Outcome) -> Outcome:
        try:
            async with session.post(self._address(call.route), data=call.body) as response:
                if response.status == 200:
                    await _read(response, outcome)
                else:
                    outcome.cause, outcome.detail = f"HTTP {response.status}", await _explanation(response)
        except TimeoutError:
            outcome.cause, outcome.detail = "timeout", f"no end within {self.timeout:g} s"
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            outcome.cause, outcome.detail = "bad chunk", str(error)
        except (aiohttp.ClientError, OSError, ValueError) as error:  # the last is for a URL or key that cannot be sent
            cut = isinstance(error, aiohttp.ClientPayloadError)
            outcome.cause, outcome.detail = "cut off" if cut else "connection", str(error)
        outcome.ended = time.perf_counter()
        return outcome

    def _session(self) -> aiohttp.ClientSession:
        headers = json_headers(self.key)
        timeout = aiohttp.ClientTimeout(total=self.timeout)
        return aiohttp.ClientSession(headers=headers, timeout=timeout, connector=aiohttp.TCPConnector(limit=0))

    def _address(self, route: str) -> str:
        return server_url(self.url).removesuffix("/v1") + route


async def _read(response: aiohttp.ClientResponse, outcome: Outcome) -> None:
    rest = b""
    blank_end = None
    async for data in response.content.iter_any():
        now = time.perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or (payload := line[5:].strip()) == b"[DONE]":
                continue
            chunk = CHUNK.decode(payload)
            if chunk.error:
                outcome.cause, outcome.detail = "error in stream", _message(chunk.error)
                return
            outcome.usage = chunk.usage or outcome.usage
            for choice in chunk.choices or ():
                if outcome.finish:  # some servers put a blank choice beside the usage
                    continue
                outcome.finish = choice.finish_reason
                if _has_tokens(choice):
                    outcome.chunks.append(now)
                elif outcome.finish:
                    blank_end = now
    # Only the count tells a last token that has no text from a chunk that merely closes the answer.
    if blank_end and len(outcome.chunks) < (outcome.reported_tokens or 1):
        outcome.chunks.append(blank_end)
    if not outcome.finish:
        outcome.cause = "cut off"
        outcome.detail = "the answer ended with no finish_reason"
    elif outcome.finish in GIVEN_UP:
        outcome.cause, outcome.detail = "error in stream", f"the finish_reason is {outcome.finish}"


def _has_tokens(choice: Choice) -> bool:
    """A token may have no text yet. But some servers open and close an answer with chunks that have no token."""
    delta = choice.delta or {}
    if choice.text or any(value for name, value in delta.items() if name != "role"):  # reasoning counts too
        return True
    return not (choice.finish_reason or delta.get("role"))


async def _explanation(response: aiohttp.ClientResponse) -> str:
    data = await response.read()
    try:
        return _message(CHUNK.decode(data).error or data.decode())
    except (msgspec.DecodeError, UnicodeDecodeError):
        return _message(data.decode(errors="replace"))


def _message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)[:300]
