"""Writes what a request's answer must look like as a grammar, in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from lorafleet_router.request import Json, Tools
from lorafleet_router.sampling_params import Constraint
from lorafleet_router.text.tokenizer import Tokenizer
from lorafleet_router.text.tool_calls import HERMES, HERMES_END, MISTRAL

# Enough for indentation. With no bound, a model that would rather not go on writes spaces for ever.
JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,32}"}
NO_FORCING = '%llguidance {"no_forcing": true}\n'
PATTERN_KEYWORD = re.compile(r'"pattern(Properties)?":')
MAX_EXACT_INTEGER = 2**53  # llguidance reads numbers as doubles
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def grammar(
    constraint: Constraint | None, tools: Tools | None, template: str, tokenizer: Tokenizer, may_force: bool = True
) -> str | None:
    """None if the answer is free. Raises ValueError for what llguidance would accept, and then not keep to."""
    if (rules := _rules(constraint, tools, template, tokenizer)) is None:
        return None
    return rules if may_force and _may_force(constraint, tools, tokenizer) else NO_FORCING + rules


def _may_force(constraint: Constraint | None, tools: Tools | None, tokenizer: Tokenizer) -> bool:
    """Whether llguidance may force the tokenizer's own tokens where only one text can follow.

    Those are the tokens that the model was trained on. But they fail the grammar if they spell something else, as when
    the text holds a special token's name, or the tokenizer normalises it. So every such text must be known to be plain.
    """
    if constraint and constraint.kind == "regex":  # a pattern can hide any text
        return False
    as_json = json.dumps([constraint, tools], ensure_ascii=False)  # as the answer would spell each literal
    if PATTERN_KEYWORD.search(as_json):
        return False
    choices = constraint.value if constraint and constraint.kind == "choice" else ()  # these are not escaped
    return tokenizer.is_plain(" ".join([as_json, *choices]))


def _rules(constraint: Constraint | None, tools: Tools | None, template: str, tokenizer: Tokenizer) -> str | None:
    if tools and tools.choice == "required":
        return "start: calls\n" + _calls(tools, template, tokenizer)
    if constraint and tools and tools.choice == "auto":
        return f"start: answer | calls\nanswer: {_answer(constraint)}\n" + _calls(tools, template, tokenizer)
    return f"start: {_answer(constraint)}" if constraint else None


def _answer(constraint: Constraint) -> str:
    if constraint.kind == "json":
        return _schema(constraint.value)
    if constraint.kind == "choice":
        return f"CHOICE\nCHOICE: {' | '.join(map(json.dumps, constraint.value))}"
    trailing_backslashes = len(constraint.value) - len(constraint.value.rstrip("\\"))
    if trailing_backslashes % 2:
        raise ValueError("the regex ends with a lone backslash")
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(constraint.value, 'dw')}/"


def _calls(tools: Tools, template: str, tokenizer: Tokenizer) -> str:
    """The rules for tool calls, in the form that the chat template uses; by default bare objects, as in Llama 3."""

    def marker(text: str) -> str:
        number = tokenizer.token_id(text)
        return json.dumps(text) if number is None else f"<[{number}]>"

    before = ""
    between = '"; "'
    after = ""
    key = "arguments"
    if HERMES in template:
        before = rf'{marker(HERMES)} "\n"'
        after = rf'"\n" {marker(HERMES_END)}'
        between = rf'{after} "\n" {before}'
    elif MISTRAL in template:
        before = f'{marker(MISTRAL)} " "? "["'
        between = '", "'
        after = '"]"'
    elif '"parameters"' in template:
        key = "parameters"
    functions = tools.callable_functions()
    more = f"({between} call)*" if tools.parallel and not tools.name else ""
    lines = [f"calls: {before} call {more} {after}", "call: " + " | ".join(f"c{i}" for i in range(len(functions)))]
    for i, function in enumerate(functions):
        head = json.dumps(f'{{"name": "{function["name"]}", "{key}": ')
        lines += [f'c{i}: {head} a{i} "}}"', f"a{i}: {_schema(_arguments(function))}"]
    return "\n".join(lines)


def _arguments(function: Json) -> Json:
    return dict(function.get("parameters") or {"additionalProperties": False}, type="object")


def _schema(schema: dict[str, Any]) -> str:
    _check_literals(schema, literal=False)
    return f"%json {json.dumps(schema | {'x-guidance': JSON_OPTIONS})}"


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
