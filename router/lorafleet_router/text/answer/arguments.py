"""Reads a call's arguments in each family's form, and writes them as JSON while they come.

Each reader returns whether it reached their end. Only then has it written the last brace, so the arguments of a call
that is cut short or broken are never valid JSON.
"""

import json
from typing import NamedTuple

import regex

from lorafleet_router.text.answer import markers
from lorafleet_router.text.answer.scanner import GAP, Pattern, Reading, Scanner, Write, any_of
from lorafleet_router.text.answer.schema import Schema

MAX_KEY_LENGTH = 256
MAX_CALL_DEPTH = 64  # of the objects and arrays in one of Gemma's calls
SPACES = " \t\r\n"

_BRACE_OR_QUOTE = regex.compile(r'[{}"]')
_ESCAPE_OR_QUOTE = regex.compile(r'(?s)\\.|"')


def copy_json(scanner: Scanner, write: Write, depth: int = 0) -> Reading[bool]:
    """Passes an object on as it is. `depth` counts the braces that are open already."""
    while found := (yield from scanner.until(_BRACE_OR_QUOTE, write)):
        write(found[0])
        if found[0] == '"':
            while found := (yield from scanner.until(_ESCAPE_OR_QUOTE, write)):
                write(scanner.visible(found[0]))
                if found[0] == '"':
                    break
        else:
            depth += 1 if found[0] == "{" else -1
            if not depth:
                return True
    return False


class Tags(NamedTuple):
    """A form that puts each key and each value between tags, and writes strings without quotes."""

    key: Pattern  # all that comes before a value, or else the arguments' end, which has no group `key`
    value_start: Pattern | None  # what may follow that, and is no part of the value
    value_end: Pattern


def _tags(*, key: tuple[str, str], value_start: str = "", value_end: str, ends: tuple[str, ...]) -> Tags:
    """A value may hold its own closing tag, which therefore counts only before another key or the arguments' end."""
    before_key, after_key = key
    return Tags(
        key=regex.compile(rf"{before_key}(?P<key>[^<>\n]{{0,{MAX_KEY_LENGTH}}}){after_key}|{any_of(*ends)}"),
        value_start=regex.compile(value_start) if value_start else None,
        value_end=regex.compile(rf"{value_end}{GAP}(?={before_key}|{any_of(*ends)})"),
    )


QWEN_TAGS = _tags(
    key=(markers.PARAMETER, ">"),
    value_start=r"\n",
    value_end=rf"\n?{markers.PARAMETER_END}",
    ends=(markers.FUNCTION_END, markers.TOOL_CALL_END),
)
GLM_TAGS = _tags(
    key=(markers.ARG_KEY, markers.ARG_KEY_END + GAP + markers.ARG_VALUE),
    value_end=markers.ARG_VALUE_END,
    ends=(markers.TOOL_CALL_END,),
)


def read_tags(tags: Tags, scanner: Scanner, write: Write, schema: Schema) -> Reading[bool]:
    """A string is passed on as it comes. Any other value waits for its end, which decides its type."""
    write("{")
    separator = ""
    yield from scanner.skip(SPACES)
    while found := (yield from scanner.match(tags.key)):
        if found["key"] is None:
            write("}")
            return True
        key = scanner.visible(found["key"])
        write(f"{separator}{_quoted(key)}: ")
        separator = ", "
        if tags.value_start:
            yield from scanner.match(tags.value_start)
        value_schema = schema.of_property(key)
        if not (yield from _read_text(scanner, write, tags.value_end, value_schema, value_schema.is_string)):
            break
    return False


_QUOTE = regex.compile(any_of(markers.GEMMA_QUOTE))
_VALUE_START = regex.compile(rf"[{{\[]|{_QUOTE.pattern}")
_BARE_VALUE_END = regex.compile(r"(?=[,}\]])")
_KEY = regex.compile(
    rf"{_QUOTE.pattern}(?P<key>[^<]{{0,{MAX_KEY_LENGTH}}}){_QUOTE.pattern}{GAP}:"
    rf"|(?P<key>[^<:,{{}}]{{1,{MAX_KEY_LENGTH}}}):"
)
_COMMA = regex.compile(",")
_CLOSING_BRACKETS = {"{": ("}", regex.compile(r"\}")), "[": ("]", regex.compile(r"\]"))}


def read_gemma(scanner: Scanner, write: Write, schema: Schema, depth: int = 0) -> Reading[bool]:
    """Reads one value in Gemma's notation, which is JSON with bare keys, and with a marker in place of quotes."""
    yield from scanner.skip(SPACES)
    start = yield from scanner.match(_VALUE_START)
    if start is None:
        text = yield from scanner.collect(_BARE_VALUE_END)
        if text := (text or "").strip():
            write("null" if text in ("null", "None") else schema.to_json(text))
        return bool(text)
    if start[0] == markers.GEMMA_QUOTE:
        return (yield from _read_text(scanner, write, _QUOTE, schema, schema.may_be_string))
    return depth < MAX_CALL_DEPTH and (yield from _read_gemma_members(start[0], scanner, write, schema, depth + 1))


def _read_gemma_members(bracket: str, scanner: Scanner, write: Write, schema: Schema, depth: int) -> Reading[bool]:
    """Reads an object or an array, from after its first bracket."""
    closing_bracket, end = _CLOSING_BRACKETS[bracket]
    write(bracket)
    count = 0
    while True:
        yield from scanner.skip(SPACES)
        if (yield from scanner.match(end)):
            write(closing_bracket)
            return True
        if count:
            write(", ")
        if bracket == "[":
            member_schema = schema.of_item(count)
        elif found := (yield from scanner.match(_KEY)):
            key = scanner.visible(found["key"])
            write(f"{_quoted(key)}: ")
            member_schema = schema.of_property(key)
        else:
            return False
        if not (yield from read_gemma(scanner, write, member_schema, depth)):
            return False
        count += 1
        yield from scanner.skip(SPACES)
        yield from scanner.match(_COMMA)


def _read_text(scanner: Scanner, write: Write, end: Pattern, schema: Schema, is_string: bool) -> Reading[bool]:
    """Reads a value that has no escapes, up to `end`."""
    if not is_string:
        text = yield from scanner.collect(end)
        if text is not None:
            write(schema.to_json(text))
        return text is not None
    write('"')
    found = yield from scanner.until(end, lambda piece: write(_quoted(piece)[1:-1]))
    if found:
        write('"')
    return found is not None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
