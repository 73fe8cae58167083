"""Reads `--dataset`: conversations in ShareGPT's or OpenAI's format, as JSON or JSON Lines, plain or gzipped."""

import gzip
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lorafleet_router.errors import StartError

CHARACTERS_PER_TOKEN = 4  # an estimate, so that every server is asked for the same lengths whatever its tokenizer
USER_ROLES = ("human", "user")
ASSISTANT_ROLES = ("gpt", "assistant", "chatgpt", "bard", "bing", "model")
TURN_FIELDS = ("conversations", "conversation", "messages", "items")  # the fields that may hold a record's turns
GZIP_MAGIC = b"\x1f\x8b"
COLUMNAR_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")  # Parquet, Arrow's files and Arrow's streams


class Sample(NamedTuple):
    """A conversation's first question, and the estimated length of its answer."""

    prompt: str
    output_tokens: int


def read_dataset(path: Path) -> tuple[list[Sample], int]:
    """A sample from each conversation, and how many conversations have no question with an answer."""
    try:
        data = path.read_bytes()
        if data.startswith(COLUMNAR_MAGIC):
            raise StartError(f"--dataset: {path} is Parquet or Arrow; save it as JSON Lines, as Dataset.to_json does")
        if data.startswith(GZIP_MAGIC):
            data = gzip.decompress(data)
        text = data.decode(json.detect_encoding(data))  # as `json.loads` does, which cannot read JSON Lines
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise StartError(f"--dataset: cannot read {path}: {error}") from None
    found = [_first_sample(record) for record in _records(text, path)]
    samples = [sample for sample in found if sample]
    if not samples:
        example = '{"conversations": [{"from": "human", "value": "..."}, {"from": "gpt", "value": "..."}]}'
        raise StartError(f"--dataset: {path} has no question with an answer; a record looks like {example}")
    return samples, len(found) - len(samples)


def _records(text: str, path: Path) -> Iterator[Any]:
    """The conversations in a series of JSON values, each of which is one conversation or a list of them."""
    # Unlike msgspec, `json` takes the lone surrogates and the control characters that scraped text has.
    decoder = json.JSONDecoder(strict=False)
    offset = 0
    while offset < len(text):
        if text[offset].isspace():
            offset += 1
            continue
        try:
            value, offset = decoder.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            raise StartError(f"--dataset: {path} is neither JSON nor JSON Lines: {error}") from None
        if _is_list_of_conversations(value):
            yield from value
        else:
            yield value


def _is_list_of_conversations(value: Any) -> bool:
    """A list that begins with a turn is not: it is one conversation."""
    return isinstance(value, list) and not (value and _role(value[0]))


def _first_sample(record: Any) -> Sample | None:
    question = None
    for turn in _turns(record):
        role = _role(turn)
        if not role:
            continue
        text = _text(turn.get("value") or turn.get("content"))
        if not text:
            continue
        if role in USER_ROLES:
            question = text.encode(errors="replace").decode()  # a lone surrogate cannot be sent, so it becomes "?"
        elif role in ASSISTANT_ROLES and question:
            return Sample(question, math.ceil(len(text) / CHARACTERS_PER_TOKEN))
    return None


def _turns(record: Any) -> list[Any]:
    """A record is a list of turns, or an object that has one."""
    turns = record
    if isinstance(record, dict):
        turns = next((record[field] for field in TURN_FIELDS if record.get(field)), None)
    return turns if isinstance(turns, list) else []


def _role(turn: Any) -> str:
    """Who speaks, in lower case. Empty for anything but a turn."""
    is_turn = isinstance(turn, dict) and ("value" in turn or "content" in turn)
    if not is_turn:
        return ""
    return str(turn.get("from") or turn.get("role") or "").lower()


def _text(content: Any) -> str:
    """The text of a turn, whose content is a string or OpenAI's list of parts."""
    if isinstance(content, list):
        parts = [part.get("text") for part in content if isinstance(part, dict)]
        return "".join(part for part in parts if isinstance(part, str))
    return content if isinstance(content, str) else ""
