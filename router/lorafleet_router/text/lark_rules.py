"""Collects the rules of one grammar, and writes the expressions that all its parts need."""

import json
import re
from typing import Any

from lorafleet_router.text.tokenizer import Tokenizer

# Enough for indentation. With no bound, a model that would rather not go on writes spaces for ever.
JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,32}"}
MAX_EXACT_INTEGER = 2**53  # llguidance reads numbers as doubles
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
MAX_GRAMMAR_LENGTH = 1 << 20  # characters
ANY_TEXT = "/(?s:.*)/"


class Rules:
    """A grammar in the making. A rule's name is in lower case. A terminal's is in upper case, and it is one regex."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lines: list[str] = []
        self._names = 0
        self._length = 0

    def new_name(self) -> str:
        self._names += 1
        return f"r{self._names}"

    def rule(self, body: str, name: str | None = None) -> str:
        """Adds a rule, and returns its name."""
        name = name or self.new_name()
        self._lines.append(f"{name}: {body}")
        self._length += len(self._lines[-1])
        if self._length > MAX_GRAMMAR_LENGTH:
            raise ValueError(
                f"its grammar has {self._length:,} characters or more, over the limit of {MAX_GRAMMAR_LENGTH:,}"
            )
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, self.new_name().upper())

    def json(self, schema: dict[str, Any]) -> str:
        _check_literals(schema, literal=False)
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': JSON_OPTIONS})}")

    def marker(self, text: str) -> str:
        """The marker's own token if the tokenizer has one, and otherwise its text."""
        number = self._tokenizer.token_id(text)
        return json.dumps(text) if number is None else f"<[{number}]>"

    def text_until(self, closer: str, text: str = ANY_TEXT, without: tuple[str, ...] = ()) -> str:
        """A text that matches the terminal `text`, and then `closer`. It holds neither that, nor any of `without`."""
        banned = "|".join(map(re.escape, without or (closer,)))
        body = f"({text}) & ~{pattern(f'(?s:.*)(?:{banned})(?s:.*)')}"
        if self._tokenizer.token_id(closer) is None:
            # The lexer never goes back, so a text and a closer that is text too must be one terminal.
            return self.terminal(f"({body}) {json.dumps(closer)}")
        return f"{self.terminal(body)} {self.marker(closer)}"

    def long_text_until(self, closer: str, text: str) -> str:
        """As `text_until`, for a `text` that counts so far that llguidance could not also keep the closer out of it."""
        if self._tokenizer.token_id(closer) is not None:
            return f"{self.terminal(text)} {self.marker(closer)}"
        name = self.new_name()
        self.rule(self.terminal(f"({text}) {json.dumps(closer)}"), f"{name}[lazy]")  # so it ends at the first closer
        return name

    def text(self) -> str:
        return "\n".join(self._lines)


def pattern(expression: str) -> str:
    r"""A regex as Lark writes it. As in JSON Schema, \d and \w match only ASCII."""
    trailing_backslashes = len(expression) - len(expression.rstrip("\\"))
    if trailing_backslashes % 2:
        raise ValueError("the regex ends with a lone backslash")
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(expression, 'dw')}/"


def one_of(expressions: list[str]) -> str:
    if not expressions:
        raise ValueError("no text would match it")
    return f"({' | '.join(expressions)})"


def _check_literals(part: Any, literal: bool) -> None:
    """Walks a schema for integers that llguidance would round. `literal` is true inside a const or an enum."""
    if isinstance(part, dict):
        for key, value in part.items():
            named = not literal and key in NAMED_SCHEMAS and isinstance(value, dict)
            _check_literals(list(value.values()) if named else value, literal or key in ("const", "enum"))
    elif isinstance(part, list):
        for value in part:
            _check_literals(value, literal)
    elif literal and isinstance(part, int) and abs(part) > MAX_EXACT_INTEGER:
        raise ValueError(f"a const or enum has a whole number beyond {MAX_EXACT_INTEGER:,}, which would be rounded")
