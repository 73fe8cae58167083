"""What a call returns."""

from dataclasses import dataclass
from typing import Self

from lorafleet_proto import inference_pb2 as api


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    logprob: float | None
    alternatives: list["Token"]


@dataclass(frozen=True)
class ToolCall:
    """In a stream, only a call's first piece has its id and name."""

    index: int
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Choice:
    index: int
    text: str
    token_ids: list[int]
    tokens: list[Token]  # only with logprobs
    tool_calls: list[ToolCall]
    finish_reason: str | None  # "stop", "length" or "tool_calls"; None while it goes on
    prompt_tokens: list[Token]  # only with echo


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Completion:
    """A whole answer, or a piece of a stream. The properties are those of its first choice."""

    choices: list[Choice]
    usage: Usage | None  # in a stream, only the last piece has it
    adapter_digest: str | None

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason

    @classmethod
    def from_message(cls, message: api.Completion) -> Self:
        counts = message.usage.prompt_tokens, message.usage.completion_tokens, message.usage.cached_tokens
        usage = Usage(*counts) if message.HasField("usage") else None
        return cls([_choice(choice) for choice in message.choices], usage, message.adapter_digest or None)


def _choice(choice: api.Choice) -> Choice:
    reason = api.FinishReason.Name(choice.finish_reason).removeprefix("FINISH_REASON_").lower()
    return Choice(
        choice.index,
        choice.text,
        list(choice.token_ids),
        [_token(token) for token in choice.tokens],
        [ToolCall(call.index, call.id, call.name, call.arguments) for call in choice.tool_calls],
        reason if choice.finish_reason else None,
        [_token(token) for token in choice.prompt_tokens],
    )


def _token(token: api.Token) -> Token:
    logprob = token.logprob if token.HasField("logprob") else None
    return Token(token.id, token.text, logprob, [_token(other) for other in token.alternatives])
