"""Writes what a request's answer must look like as a grammar, in llguidance's dialect of Lark."""

import json
from typing import Any

from lorafleet_router.request import Constraint, Json, Tools
from lorafleet_router.text.tokenizer import Tokenizer
from lorafleet_router.text.tool_calls import HERMES, HERMES_END, MISTRAL

# Enough for indentation. With no bound, a model that would rather not go on writes spaces for ever.
JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,32}"}


def grammar(constraint: Constraint | None, tools: Tools | None, template: str, tokenizer: Tokenizer) -> str | None:
    """None if the answer is free."""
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
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(constraint.value, 'dw')}/"


def _calls(tools: Tools, template: str, tokenizer: Tokenizer) -> str:
    """In the form that the template teaches; bare objects, as Llama 3 writes them, if it teaches no other."""

    def marker(text: str) -> str:
        number = tokenizer.token_id(text)
        return json.dumps(text) if number is None else f"<[{number}]>"

    before, between, after, key = "", '"; "', "", "arguments"
    if HERMES in template:
        before, after = rf'{marker(HERMES)} "\n"', rf'"\n" {marker(HERMES_END)}'
        between = rf'{after} "\n" {before}'
    elif MISTRAL in template:
        before, between, after = f'{marker(MISTRAL)} " "? "["', '", "', '"]"'
    elif '"parameters"' in template:
        key = "parameters"
    functions = [function for function in tools.functions if tools.name in (None, function["name"])]
    more = f"({between} call)*" if tools.parallel and not tools.name else ""
    lines = [f"calls: {before} call {more} {after}", "call: " + " | ".join(f"c{i}" for i in range(len(functions)))]
    for i, function in enumerate(functions):
        head = json.dumps(f'{{"name": "{function["name"]}", "{key}": ')
        lines += [f'c{i}: {head} a{i} "}}"', f"a{i}: {_schema(_arguments(function))}"]
    return "\n".join(lines)


def _arguments(function: Json) -> Json:
    return dict(function.get("parameters") or {"additionalProperties": False}, type="object")


def _schema(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': JSON_OPTIONS})}"
