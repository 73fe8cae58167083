"""Grammars for forced tool calls, in each of the forms that answer/markers.py lists."""

import json

from lorafleet_router.request import Json, Tools
from lorafleet_router.text.answer import markers
from lorafleet_router.text.answer.markers import CallForm
from lorafleet_router.text.answer.schema import Schema
from lorafleet_router.text.lark_arguments import GemmaValues, glm_arguments, qwen_arguments
from lorafleet_router.text.lark_rules import Rules, one_of

NEWLINE = r'"\n"'
# The forms in which a call is one JSON object that holds the tool's name.
OBJECT_FORMS = (CallForm.HERMES, CallForm.MISTRAL_LIST, CallForm.LLAMA, CallForm.BARE_JSON)
SEPARATORS = {
    CallForm.QWEN_TAGS: NEWLINE,
    CallForm.GLM: f"{NEWLINE}?",
    CallForm.HERMES: NEWLINE,
    CallForm.MISTRAL_LIST: '", "',
    CallForm.LLAMA: '"; "',
    CallForm.BARE_JSON: '"; "',
}


def calls(rules: Rules, tools: Tools, form: CallForm) -> str:
    """An expression for one call, or for several if the request allows it. A call in Harmony ends the answer."""
    call = rules.rule(one_of([rules.rule(_call(rules, function, form)) for function in tools.callable_functions()]))
    several = tools.parallel and not tools.name and form is not CallForm.HARMONY
    expression = f"{call} ({SEPARATORS.get(form, '')} {call})*" if several else call
    if form is CallForm.MISTRAL_LIST:
        return f'{rules.marker(markers.MISTRAL_CALLS)} " "? "[" {expression} "]"'
    return expression


def _call(rules: Rules, function: Json, form: CallForm) -> str:
    marker = rules.marker
    name = function["name"]
    parameters = dict(function.get("parameters") or {"additionalProperties": False}, type="object")
    schema = Schema(parameters, root=parameters)
    match form:
        case CallForm.QWEN_TAGS:
            head = json.dumps(f"\n{markers.FUNCTION}{name}>\n")
            tail = json.dumps(f"{markers.FUNCTION_END}\n")
            body = f"{head} {qwen_arguments(rules, schema)} {tail}"
        case CallForm.GLM:
            body = f"{json.dumps(name)} {NEWLINE}? {glm_arguments(rules, schema)}"
        case CallForm.HERMES:
            body = f"{NEWLINE} {_object(rules, name, 'arguments', parameters)} {NEWLINE}"
        case CallForm.GEMMA:
            arguments = GemmaValues(rules).value(schema)
            return f'{marker(markers.GEMMA_CALL)} "call:{name}" {arguments} {marker(markers.GEMMA_CALL_END)}'
        case CallForm.MISTRAL:
            return f'{marker(markers.MISTRAL_CALLS)} "{name}" {marker(markers.MISTRAL_ARGS)} {rules.json(parameters)}'
        case CallForm.HARMONY:
            recipient = f'" to=functions.{name}"'
            channel = f'{marker(markers.CHANNEL)} "commentary"'
            content_type = f'(" "? {marker(markers.CONSTRAIN)} "json" | " " "json")?'
            header = f"({recipient} {channel} | {channel} {recipient}) {content_type} {marker(markers.MESSAGE)}"
            return f"{header} {rules.json(parameters)}"
        case _:
            return _object(rules, name, "parameters" if form is CallForm.LLAMA else "arguments", parameters)
    return f"{marker(markers.TOOL_CALL)} {body} {marker(markers.TOOL_CALL_END)}"


def _object(rules: Rules, name: str, key: str, parameters: Json) -> str:
    head = json.dumps(f'{{"name": "{name}", "{key}": ')
    return f'{head} {rules.json(parameters)} "}}"'
