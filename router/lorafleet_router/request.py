"""What every front end translates to, and gets back."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Chat(NamedTuple):
    messages: list[dict[str, str]]


class Blend(NamedTuple):
    names: tuple[str, ...]
    weights: tuple[float, ...]
    strategy: str = "sum"  # of the deltas, or one of LoRAX's
    density: float = 1
    sign_by_frequency: bool = False


@dataclass(frozen=True)
class Request:
    model: str | Blend | None  # None is the base
    prompt: str | list[int] | Chat
    max_tokens: int | None = None  # None runs to the limit
    length_field: str = "max_tokens"  # what the wire format calls it, for errors
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token's own; None for no logprobs
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    stream: bool = False
    always_adapted: bool = False  # activated LoRA applies without its invocation


class Token(NamedTuple):
    id: int
    logprob: float
    top: list[tuple[int, float]]
    offset: int  # how many characters were decoded before it


@dataclass(slots=True)
class Event:
    """One or more new tokens, and the text that is now certain. Text may lag behind the tokens."""

    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    finish: str | None = None  # "stop" or "length"
