"""The parser of a streamed answer. It knows every form in markers.py, whichever model writes it.

- Reasoning that is never closed lasts to the answer's end. Nothing inside it is a call.
- Reasoning is moved out of the text only where a model begins it: at the answer's start, after a call, or with a
  special token. A marker that is written elsewhere is being talked about, and stays.
- What turns out not to be a call to a known tool is text.
"""

import json
import random
import string
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import regex

from lorafleet_router.request import TOOL_NAME, ToolCallDelta, Tools
from lorafleet_router.text.answer import markers
from lorafleet_router.text.answer.arguments import GLM_TAGS, QWEN_TAGS, SPACES, copy_json, read_gemma, read_tags
from lorafleet_router.text.answer.markers import CLOSERS, LABELS, OPENERS
from lorafleet_router.text.answer.reasoning import NO_REASONING, Reasoning
from lorafleet_router.text.answer.scanner import (
    GAP,
    NEVER,
    PLACEHOLDER_OF,
    Match,
    Pattern,
    Reading,
    Scanner,
    Write,
    any_of,
)
from lorafleet_router.text.answer.schema import Schema

_TOOL_CALL = any_of(markers.TOOL_CALL) + GAP
_MISTRAL = any_of(markers.MISTRAL_CALLS) + GAP
_MISTRAL_TAIL = rf"(?:{any_of(markers.MISTRAL_ID)}\w{{1,64}})?{any_of(markers.MISTRAL_ARGS)}?{GAP}"
# What leads up to a call's arguments in each form. The group has the tool's name, and its own name is the form's.
CALL_HEADS = (
    rf"{_TOOL_CALL}{markers.FUNCTION}(?P<qwen>{TOOL_NAME})>",
    rf"{_TOOL_CALL}(?P<glm>{TOOL_NAME}){GAP}(?={any_of(markers.ARG_KEY, markers.TOOL_CALL_END)})",
    rf"{any_of(markers.GEMMA_CALL)}{GAP}call:(?P<gemma>{TOOL_NAME}){GAP}(?=\{{)",
    rf"{_MISTRAL}(?P<json>{TOOL_NAME}){_MISTRAL_TAIL}(?=\{{)",
    rf"(?:{any_of(markers.TOOL_CALL, markers.PYTHON_TAG)}|{_MISTRAL}\[?){GAP}(?=\{{)",  # an object that holds the name
)
ARGUMENT_READERS: dict[str, Callable[[Scanner, Write, Schema], Reading[bool]]] = {
    "qwen": partial(read_tags, QWEN_TAGS),
    "glm": partial(read_tags, GLM_TAGS),
    "gemma": read_gemma,
    "json": lambda scanner, write, schema: copy_json(scanner, write),
}
NAME_FIRST = regex.compile(
    rf'\{{{GAP}"name"{GAP}:{GAP}"({TOOL_NAME})"{GAP},{GAP}"(?:arguments|parameters)"{GAP}:{GAP}(?=\{{)'
)
CALL_END = regex.compile(any_of(markers.TOOL_CALL_END, markers.GEMMA_CALL_END, "]", ";", ","))

# Harmony's recipient may stand before or after the channel. The prompt has the start of the first header.
HARMONY_HEADER = regex.compile(
    rf"(?:{any_of(markers.START)}assistant)?(?: ?to=(?P<to>{TOOL_NAME}) ?)?"
    rf"{any_of(markers.CHANNEL)}(?P<channel>[a-z]{{1,16}})(?: to=(?P<to>{TOOL_NAME}))?"
    rf"(?: ?{any_of(markers.CONSTRAIN)})?(?: ?[a-z]{{1,16}})? ?{any_of(markers.MESSAGE)}"
)
HARMONY_END = regex.compile(any_of(*markers.MESSAGE_ENDS))
OBJECT_START = regex.compile(rf"{GAP}(?=\{{)")
NOTHING = regex.compile(NEVER)

OPENER_OF = {form: opener for opener in OPENERS for form in (opener, PLACEHOLDER_OF[opener])}


class Parts(NamedTuple):
    """What has become certain with one piece of an answer."""

    reasoning: str
    text: str
    calls: list[ToolCallDelta]


class AnswerParser:
    """Splits one answer into reasoning, text and tool calls."""

    def __init__(self, tools: Tools | None, reasoning: Reasoning = NO_REASONING) -> None:
        """Without `tools`, nothing is a call."""
        self.in_reasoning = reasoning.is_separate and reasoning.opened is not None  # between its markers
        self._functions = {function["name"]: function for function in tools.callable_functions()} if tools else {}
        self._parallel = tools is None or tools.parallel
        self._rules = reasoning
        self._scanner = Scanner()
        self._position = 0  # characters so far
        self._hidden_markers = deque[tuple[int, str]]()  # those that the text has not reached yet
        self._in_plain_text = False
        self._has_reasoned = False
        self._begun_calls = 0
        self._whole_calls = 0
        # What is certain, and has not been returned yet:
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._calls: list[tuple[ToolCallDelta, list[str]]] = []  # each with the pieces of its arguments
        self._reader = self._read()

    @property
    def has_whole_calls(self) -> bool:
        """Whether it has returned calls, and none of them was cut short."""
        return 0 < self._begun_calls == self._whole_calls

    @property
    def is_idle(self) -> bool:
        """Whether all text is just text until the next hidden marker, and so need not be pushed."""
        return self._in_plain_text and not self._functions and not self._hidden_markers

    def add_hidden_marker(self, marker: str, ahead: int) -> None:
        """Notes a marker that is a special token, and so is missing from the text after `ahead` more characters."""
        self._hidden_markers.append((self._position + ahead, marker))

    def push(self, text: str, last: bool) -> Parts:
        start = self._position
        self._position += len(text)
        while self._hidden_markers and self._hidden_markers[0][0] <= self._position:
            position, marker = self._hidden_markers.popleft()
            text = text[: position - start] + PLACEHOLDER_OF[marker] + text[position - start :]
            start -= 1
        self._scanner.feed(text, last)
        next(self._reader, None)
        calls = [call._replace(arguments="".join(pieces)) for call, pieces in self._calls]
        parts = Parts("".join(self._reasoning), "".join(self._text), calls)
        self._reasoning.clear()
        self._text.clear()
        self._calls.clear()
        return parts

    def _read(self) -> Reading[None]:
        scanner = self._scanner
        rules = self._rules
        may_be_harmony = self._functions or markers.CHANNEL in rules.openers
        if rules.opened:
            yield from self._read_reasoning(
                rules.opened, is_separate=rules.is_separate, is_continued=rules.is_continued
            )
        elif may_be_harmony and (header := (yield from scanner.match(HARMONY_HEADER))):
            yield from self._read_harmony(header)
            return
        at_start = True  # of the answer, or of what follows reasoning or a call
        while True:
            openers = () if rules.has_grammar and self._has_reasoned else rules.openers
            start_pattern, text_pattern = _patterns(openers, has_tools=bool(self._functions))
            found = (yield from scanner.match(start_pattern)) if at_start else None
            if not found:
                self._in_plain_text = True
                found = yield from scanner.until(text_pattern, self._text.append)
                self._in_plain_text = False
            if not found:
                return
            at_start = True
            if found["separate"]:
                yield from self._read_reasoning(OPENER_OF[found["separate"]], is_separate=True)
            elif found["inline"]:
                self._text.append(scanner.visible(found[0]))
                yield from self._read_reasoning(OPENER_OF[found["inline"]], is_separate=False)
            elif at_start := (yield from self._read_call(found)):
                yield from scanner.skip(SPACES)
                yield from scanner.match(CALL_END)
                yield from scanner.skip(SPACES)

    def _read_reasoning(self, opener: str, is_separate: bool, is_continued: bool = False) -> Reading[None]:
        """Reads from after the opener. The newlines around separate reasoning belong to its markers."""
        scanner = self._scanner
        lead, closer, closer_with_newlines = _reasoning_patterns(opener)
        if not is_separate:
            if found := (yield from scanner.until(closer, self._text.append)):
                self._text.append(scanner.visible(found[0]))
            return
        self.in_reasoning = True
        if not is_continued:
            yield from scanner.match(lead)
            yield from scanner.skip("\n")
        write = _after_newline(self._reasoning.append) if self._has_reasoned else self._reasoning.append
        self._has_reasoned = True
        if not (yield from scanner.until(closer_with_newlines, write)):
            return
        self.in_reasoning = False
        if self._rules.exact_gap is None:
            yield from scanner.skip("\n")
        elif self._rules.exact_gap:
            yield from scanner.match(regex.compile(self._rules.exact_gap))

    def _read_harmony(self, header: Match | None) -> Reading[None]:
        """The channel `analysis` is reasoning. A message to a known tool is a call, and any other is text."""
        scanner = self._scanner
        is_separate = markers.CHANNEL in self._rules.openers
        write_reasoning: Write = self._reasoning.append
        write_text: Write = self._text.append
        while True:
            channel = header and header["channel"]
            name = ((header and header["to"]) or "").removeprefix("functions.")
            if name in self._functions and (yield from scanner.match(OBJECT_START)):
                yield from self._read_arguments(name, "json")
                end = yield from scanner.until(HARMONY_END, _discard)
            elif channel == "analysis" and is_separate:
                self.in_reasoning = True
                end = yield from scanner.until(HARMONY_END, write_reasoning)
                self.in_reasoning = end is None
                write_reasoning = _after_newline(self._reasoning.append)
            else:
                # A structured answer may spell a marker.
                end = yield from scanner.until(NOTHING if self._rules.has_grammar else HARMONY_END, write_text)
                write_text = _after_newline(self._text.append)
            if not end:
                return
            header = yield from scanner.match(HARMONY_HEADER)

    def _read_call(self, head: Match) -> Reading[bool]:
        """Reads on from one of CALL_HEADS. Returns whether that was a call; if not, it has become text."""
        form = next((form for form in ARGUMENT_READERS if head[form]), None)
        if form is None:
            return (yield from self._read_object_with_name(head[0]))
        if head[form] not in self._functions:
            self._text.append(head[0])
            return False
        yield from self._read_arguments(head[form], form)
        return True

    def _read_object_with_name(self, head: str) -> Reading[bool]:
        """If the name comes first, the arguments are passed on as they come. Otherwise the call waits for its end."""
        start = yield from self._scanner.match(NAME_FIRST)
        if start and start[1] in self._functions:
            yield from self._read_arguments(start[1], "json")
            yield from copy_json(self._scanner, _discard, depth=1)
            return True
        pieces = [start[0]] if start else []
        yield from copy_json(self._scanner, pieces.append, depth=len(pieces))
        text = "".join(pieces)
        name, arguments = _name_and_arguments(text)
        if name not in self._functions:
            self._text.append(head + text)
            return False
        if write := self._begin_call(name):
            write(arguments)
            self._whole_calls += 1
        return True

    def _read_arguments(self, name: str, form: str) -> Reading[None]:
        parameters = self._functions[name].get("parameters") or {}
        write = self._begin_call(name)
        self._scanner.spells_markers = True  # an argument must lose nothing
        is_whole = yield from ARGUMENT_READERS[form](self._scanner, write or _discard, Schema(parameters, parameters))
        self._scanner.spells_markers = False
        if write and is_whole:
            self._whole_calls += 1

    def _begin_call(self, name: str) -> Write | None:
        """Returns what takes the call's arguments, or None if the request wants no further call."""
        if self._begun_calls and not self._parallel:
            return None
        # Mistral's templates refuse any id but nine letters and digits.
        call_id = "".join(random.choices(string.ascii_letters, k=9))
        self._calls.append((ToolCallDelta(self._begun_calls, call_id, name, ""), []))
        self._begun_calls += 1
        return self._write_arguments

    def _write_arguments(self, piece: str) -> None:
        if not self._calls:
            self._calls.append((ToolCallDelta(self._begun_calls - 1, "", "", ""), []))
        self._calls[-1][1].append(piece)


@cache
def _patterns(openers: tuple[str, ...], has_tools: bool) -> tuple[Pattern, Pattern]:
    """What may begin reasoning or a call at the start of an answer, and what may in the middle of its text."""
    separate = [opener for opener in openers if opener in CLOSERS]
    special = "|".join(PLACEHOLDER_OF[opener] for opener in separate) or NEVER
    calls = f"{GAP}(?:{'|'.join(CALL_HEADS)})" if has_tools else NEVER
    bare_object = OBJECT_START.pattern if has_tools else NEVER
    inline = any_of(*OPENERS) if has_tools else NEVER  # only calls need to know of reasoning that stays in the text
    return (
        regex.compile(rf"{GAP}(?P<separate>{any_of(*separate)})|(?P<inline>{NEVER})|{calls}|{bare_object}"),
        regex.compile(rf"(?P<separate>{special})|(?P<inline>{inline})|{calls}"),
    )


@cache
def _reasoning_patterns(opener: str) -> tuple[Pattern, Pattern, Pattern]:
    """What may follow the opener, which is its label or itself again; the closer; and that with the newlines before."""
    closer = any_of(CLOSERS[opener])
    lead = rf"{LABELS[opener]}(?=\n|{closer})" if opener in LABELS else any_of(opener)
    return regex.compile(lead), regex.compile(closer), regex.compile(rf"\n{{0,64}}+{closer}")


def _name_and_arguments(text: str) -> tuple[str, str]:
    """Of a call that is one JSON object. Both are empty if the text is anything else."""
    try:
        fields = json.loads(text)
        name = fields.pop("name")
        arguments = fields.pop("arguments", None) or fields.pop("parameters", None) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, dict) and fields.keys() <= {"type", "id", "parameters"}:
            return name, json.dumps(arguments)
    except (ValueError, KeyError, RecursionError):
        pass
    return "", ""


def _after_newline(write: Write) -> Write:
    """Sets a further stretch of reasoning or text apart from the one before, unless it is empty."""
    separators = ["\n"]
    return lambda piece: write(separators.pop() + piece if separators else piece)


def _discard(piece: str) -> None:
    """Takes text that nobody is to see."""
