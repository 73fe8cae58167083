"""What is sent, and when."""

import gzip
import json
import math
import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, islice
from pathlib import Path
from typing import Any, Literal

import msgspec

from lorafleet_router.errors import StartError

CHARACTERS_PER_TOKEN = 4  # an estimate, so that every server is asked for the same lengths whatever its tokenizer
ASKERS = ("human", "user")
ANSWERERS = ("gpt", "assistant", "chatgpt", "bard", "bing", "model")
TURNS = ("conversations", "conversation", "messages", "items")  # the fields that may hold a record's turns

Exchange = tuple[str, int]  # a prompt, and the tokens in its answer


@dataclass(frozen=True)
class Call:
    due: float | None  # seconds after the start, or None for as soon as there is room
    route: str
    body: bytes


@dataclass(frozen=True)
class Workload:
    requests: int
    concurrency: int
    prompt_tokens: int = 512
    output_tokens: int | None = None
    vocab: int = 10_000
    rate: float | None = None
    choice: Literal["uniform", "zipf", "turns"] = "turns"
    zipf_exponent: float = 1
    exchanges: Sequence[Exchange] = ()
    chat: bool = False
    seed: int = 0
    temperature: float = 0
    top_p: float = 1

    def calls(self, models: Sequence[str]) -> list[Call]:
        """No two runs share a prompt, or the second would be answered from the server's prefix cache.

        So random prompts are not seeded, and a dataset's prompts all begin with a number that is the run's own.
        """
        seeded = random.Random(self.seed)
        count = self.requests
        rate = self.rate
        weights = [n**-self.zipf_exponent for n in range(1, len(models) + 1)] if self.choice == "zipf" else None
        dues = accumulate((seeded.expovariate(rate) for _ in range(count - 1)), initial=0) if rate else [None] * count
        mark = random.randrange(10**5, 10**6)
        chosen = seeded.sample(self.exchanges, min(count, len(self.exchanges)))
        exchanges = cycle([(f"{mark}. {prompt}", length) for prompt, length in chosen] or [None])
        names = islice(cycle(models), count) if self.choice == "turns" else seeded.choices(models, weights, k=count)
        return [self._call(*one) for one in zip(dues, names, exchanges, strict=False)]

    def _call(self, due: float | None, model: str, exchange: Exchange | None) -> Call:
        prompt, length = exchange or (random.choices(range(self.vocab), k=self.prompt_tokens), 128)
        body: dict[str, Any] = {
            "model": model,
            "max_tokens": self.output_tokens or length,
            "temperature": self.temperature,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.temperature:  # even at 1, since a server may have another default
            body["top_p"] = self.top_p
        body |= {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        return Call(due, "/v1/chat/completions" if self.chat else "/v1/completions", msgspec.json.encode(body))


def read_exchanges(path: Path) -> tuple[list[Exchange], int]:
    """Each conversation's first question with its answer's length, and how many conversations have no such pair."""
    try:
        data = path.read_bytes()
        if data.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            raise StartError(f"--dataset: {path} is Parquet or Arrow; save it as JSON Lines, as Dataset.to_json does")
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise StartError(f"--dataset: cannot read {path}: {error}") from None
    found = [_first_exchange(record) for record in _records(text, path)]
    if not any(found):
        example = '{"conversations": [{"from": "human", "value": "..."}, {"from": "gpt", "value": "..."}]}'
        raise StartError(f"--dataset: {path} has no question with an answer; a record looks like {example}")
    return list(filter(None, found)), found.count(None)


def _records(text: str, path: Path) -> Iterator[Any]:
    """Unlike msgspec, `json` takes the lone surrogates and the control characters that scraped text has."""
    decoder = json.JSONDecoder(strict=False)
    at = 0
    while at < len(text):
        if text[at].isspace():
            at += 1
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise StartError(f"--dataset: {path} is neither JSON nor JSON Lines: {error}") from None
        is_conversation = not isinstance(value, list) or any(map(_role, value[:1]))
        yield from [value] if is_conversation else value


def _first_exchange(record: Any) -> Exchange | None:
    turns = next(filter(None, map(record.get, TURNS)), None) if isinstance(record, dict) else record
    question = None
    for turn in turns if isinstance(turns, list) else ():
        if not (role := _role(turn)) or not (text := _text(turn.get("value") or turn.get("content"))):
            continue
        if role in ASKERS:
            question = text.encode(errors="replace").decode()
        elif role in ANSWERERS and question:
            return question, math.ceil(len(text) / CHARACTERS_PER_TOKEN)
    return None


def _role(turn: Any) -> str:
    """Empty for anything but a turn."""
    is_turn = isinstance(turn, dict) and ("value" in turn or "content" in turn)
    return str(turn.get("from") or turn.get("role") or "").lower() if is_turn else ""


def _text(content: Any) -> str:
    """A string, or OpenAI's list of parts."""
    parts = [part.get("text") for part in content if isinstance(part, dict)] if isinstance(content, list) else [content]
    return "".join(part for part in parts if isinstance(part, str))
