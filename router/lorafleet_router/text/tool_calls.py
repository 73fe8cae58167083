"""Finds tool calls in text that arrives in pieces. It reads a character at a time, so the pieces make no difference.

Hermes, Qwen   <tool_call>{"name": "f", "arguments": {}}</tool_call>, for each call
Llama 3        {"name": "f", "parameters": {}}; ..., at the start of the answer or after <|python_tag|>
Mistral        [TOOL_CALLS][{"name": "f", "arguments": {}}, ...], or [TOOL_CALLS]f[ARGS]{} for each call

Nothing inside the model's reasoning is a call, and the answer counts as starting again after it.
"""

import json
import random
import string
from collections import deque
from collections.abc import Generator

import regex

from lorafleet_router.request import TOOL_NAME, ToolCallDelta, Tools
from lorafleet_router.text.reasoning import ReasoningTracker

HERMES = "<tool_call>"
HERMES_END = "</tool_call>"
LLAMA = "<|python_tag|>"
MISTRAL = "[TOOL_CALLS]"
MISTRAL_ARGS = "[ARGS]"
MARKERS = (HERMES, HERMES_END, LLAMA, MISTRAL, MISTRAL_ARGS)

_GAP = r"\s{0,64}"
_MARKED = rf"(?:<tool_call>|<\|python_tag\|>|\[TOOL_CALLS\]{_GAP}(?:\[|(?P<name>{TOOL_NAME})(?:\[ARGS\])?)?){_GAP}"
_CLOSING = rf"{_GAP}(?:</tool_call>|[\];,])?{_GAP}"
# What may lead up to a call's first brace:
IN_TEXT = regex.compile(rf"{_GAP}{_MARKED}\{{")
AT_START = regex.compile(rf"{_GAP}(?:{_MARKED})?\{{")
AFTER_CALL = regex.compile(rf"{_CLOSING}(?:{_MARKED})?\{{")
CLOSING = regex.compile(_CLOSING)
HEAD = regex.compile(rf'\{{\s*"name"\s*:\s*"({TOOL_NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{{')

Reader = Generator[None, str, None]  # a parser written as a coroutine: each `yield` receives the next character


class ToolCallParser:
    """Splits a streamed answer into text and tool calls. What turns out not to be a call to a known tool is text."""

    def __init__(self, tools: Tools, reasoning: ReasoningTracker | None = None) -> None:
        """`reasoning` is needed if the prompt has opened it."""
        self.count = 0
        self._names = {function["name"] for function in tools.callable_functions()}
        self._reasoning = reasoning or ReasoningTracker()
        self._hidden_markers = deque[tuple[int, str]]()  # those that the text has not reached yet
        self._position = 0  # characters so far
        self._in_call = False  # past a call's first brace, where a marker of reasoning is only part of an argument
        self._parallel = tools.parallel
        self._held = ""  # text that may yet turn out to be part of a call
        self._text = ""  # text that is certain, and has not been returned yet
        self._calls = list[ToolCallDelta]()
        self._lead = AT_START  # the pattern that would begin a call here
        self._reader = self._read()
        next(self._reader)

    def add_hidden_marker(self, marker: str, position: int) -> None:
        """Notes a marker of reasoning that is a special token, and so is missing from the text at this position."""
        self._hidden_markers.append((position, marker))

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCallDelta]]:
        for character in text:
            while self._hidden_markers and self._hidden_markers[0][0] <= self._position:
                self._follow_reasoning(self._hidden_markers.popleft()[1])
            if self._reasoning.is_open:
                self._text += character
            else:
                self._reader.send(character)
            self._follow_reasoning(character)
            self._position += 1
        if last:
            self._release(len(self._held))
        text = self._text
        calls = self._calls
        self._text = ""
        self._calls = []
        return text, [call for call in calls if self._parallel or not call.number]

    def _follow_reasoning(self, piece: str) -> None:
        if not self._in_call and self._reasoning.push(piece):
            self._release(len(self._held))
            self._lead = AT_START

    def _read(self) -> Reader:
        while True:
            self._in_call = False
            character = yield
            self._held += character
            while not (match := self._lead.fullmatch(self._held, partial=True)):
                self._release(1)
            if match.partial:
                continue
            self._in_call = True
            if not match["name"]:
                yield from self._read_call()
            elif match["name"] in self._names:
                yield from self._read_arguments(match["name"])
            else:
                self._release(len(self._held))

    def _read_call(self) -> Reader:
        """If the name comes first, the arguments are passed on as they come. Otherwise the call waits for its end."""
        start = len(self._held) - 1
        nesting = _Nesting()
        while nesting.depth:
            character = yield
            self._held += character
            nesting.push(character)
            if character == "{" and (head := HEAD.fullmatch(self._held, start)) and head[1] in self._names:
                yield from self._read_arguments(head[1])
                nesting.depth -= 1
                while nesting.depth:
                    nesting.push((yield))
                return
        try:
            fields = json.loads(self._held[start:])
            name = fields.pop("name")
            arguments = fields.pop("arguments", None) or fields.pop("parameters", None) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if name in self._names and isinstance(arguments, dict) and fields.keys() <= {"type", "id", "parameters"}:
                return self._begin(name, json.dumps(arguments))
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        return self._release(len(self._held))

    def _read_arguments(self, name: str) -> Reader:
        self._begin(name, "{")
        nesting = _Nesting()
        while nesting.depth:
            character = yield
            nesting.push(character)
            last = self._calls.pop() if self._calls else ToolCallDelta(self.count - 1, "", "", "")
            self._calls.append(last._replace(arguments=last.arguments + character))

    def _begin(self, name: str, arguments: str) -> None:
        # Mistral's templates refuse any id but nine letters and digits.
        call_id = "".join(random.choices(string.ascii_letters, k=9))
        self._calls.append(ToolCallDelta(self.count, call_id, name, arguments))
        self.count += 1
        self._held = ""
        self._lead = AFTER_CALL

    def _release(self, count: int) -> None:
        """Gives up `count` held characters as text. Those that only close the last call are dropped."""
        closing = CLOSING.match(self._held).end() if self._lead is AFTER_CALL else 0
        self._text += self._held[closing:count]
        self._held = self._held[max(closing, count) :]
        self._lead = IN_TEXT


class _Nesting:
    """How deep JSON is, from just after an opening brace."""

    def __init__(self) -> None:
        self.depth = 1
        self._quoted = False
        self._escaped = False

    def push(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._quoted = not self._quoted
        elif self._quoted:
            self._escaped = character == "\\"
        elif character == "{":
            self.depth += 1
        elif character == "}":
            self.depth -= 1
