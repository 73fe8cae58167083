"""What every front end translates to, and gets back."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

Json = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Json]  # as a template reads them
    variables: Mapping[str, Any] = {}  # more for the template


Prompt: TypeAlias = "str | list[int] | array[int] | Chat"  # an array takes a fifth of the memory while it waits


class Blend(NamedTuple):
    names: tuple[str, ...]
    weights: tuple[float, ...]
    strategy: str = "sum"  # of the deltas, or one of LoRAX's
    density: float = 1
    sign_by_frequency: bool = False


class Constraint(NamedTuple):
    kind: Literal["json", "regex", "choice"]
    value: Any  # a schema, a pattern or a list of texts


ANY_OBJECT = Constraint("json", {"type": "object"})


class Tools(NamedTuple):
    functions: list[Json]  # each with a name, and maybe a description and parameters
    choice: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # the one that is required
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class Request:
    model: str | Blend | None  # None is the base
    prompts: tuple[Prompt, ...]
    n: int = 1  # choices for each prompt
    max_tokens: int | None = None  # None runs to the limit
    min_tokens: int = 0
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    typical_p: float = 1
    seed: int | None = None
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    constraint: Constraint | None = None
    tools: Tools | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token's own; None for no logprobs
    echo: bool = False  # the prompt gets logprobs too, and max_tokens may be 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    keep_stop: bool = False  # the text ends after what stopped it
    ignore_eos: bool = False
    add_special_tokens: bool | None = None  # by default to a text, and not to a chat, whose template writes them
    truncate: int | None = None  # keep only this many of the prompt's last tokens
    stream: bool = False
    always_adapted: bool = False  # activated LoRA applies without its invocation
    wire_names: Mapping[str, str] = field(default_factory=dict)  # where the front end has other names for these

    def name(self, field: str) -> str:
        """For errors."""
        return self.wire_names.get(field, field)


class Token(NamedTuple):
    id: int
    logprob: float | None  # None for a prompt's first
    top: list[tuple[int, float]]
    offset: int  # how many characters were decoded before it
    text: str  # what became certain with it


class Call(NamedTuple):
    """A tool call or a piece of one. Only the first piece has the id and the name."""

    number: int
    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class Event:
    """One or more new tokens of one choice, and the text that is now certain. Text may lag behind the tokens."""

    index: int = 0
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    calls: tuple[Call, ...] = ()
    finish: str | None = None  # "stop", "length" or "tool_calls"
    stop: str | int | None = None  # which of the request's stop strings or tokens ended it
