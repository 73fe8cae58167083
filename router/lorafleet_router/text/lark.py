"""Writes what a request's answer must look like as a grammar, in llguidance's dialect of Lark.

lark_calls.py       forced tool calls
lark_arguments.py   their arguments, where those are not JSON
lark_rules.py       what they all write with
"""

import json
import re

from lorafleet_router.request import Tools
from lorafleet_router.sampling_params import Constraint
from lorafleet_router.text import lark_calls
from lorafleet_router.text.answer import markers
from lorafleet_router.text.answer.reasoning import NO_REASONING, Reasoning
from lorafleet_router.text.lark_rules import Rules, one_of, pattern
from lorafleet_router.text.tokenizer import Tokenizer

NO_FORCING = '%llguidance {"no_forcing": true}\n'
PATTERN_KEYWORD = re.compile(r'"pattern(Properties)?":')


def grammar(
    constraint: Constraint | None,
    tools: Tools | None,
    template: str,
    tokenizer: Tokenizer,
    may_force: bool = True,
    reasoning: Reasoning = NO_REASONING,
) -> str | None:
    """None if the answer is free. Raises ValueError for what llguidance would accept, and then not keep to."""
    tool_choice = tools.choice if tools else "none"
    if constraint is None and tool_choice != "required":
        return None
    rules = Rules(tokenizer)
    alternatives = []
    if constraint and tool_choice != "required":
        alternatives.append(_answer(rules, constraint, reasoning))
    if tools and tool_choice != "none":
        form = markers.call_form(template)
        alternatives.append(lark_calls.calls(rules, tools, form))
        may_force = may_force and form in lark_calls.OBJECT_FORMS
    lead = _reasoning(rules, reasoning)
    rules.rule(f"{lead} {one_of(alternatives)}", "start")
    may_force = may_force and not lead and _may_force(constraint, tools, tokenizer)
    return rules.text() if may_force else NO_FORCING + rules.text()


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


def _reasoning(rules: Rules, reasoning: Reasoning) -> str:
    """An expression for what may come before the answer or the calls, which is free text between its markers."""
    marker = rules.marker
    opener = reasoning.opened or next(iter(reasoning.openers), None)
    if opener is None:
        return ""
    if opener == markers.CHANNEL:
        text = rules.text_until(markers.END, without=markers.MESSAGE_ENDS)
        return f'({marker(opener)} "analysis" {marker(markers.MESSAGE)} {text} {marker(markers.START)} "assistant")?'
    gap = r"/\n{1,2}/?" if reasoning.exact_gap is None else json.dumps(reasoning.exact_gap)
    rest = f"{rules.text_until(markers.CLOSERS[opener])} {gap}"
    return rest if reasoning.opened else rf'("\n"? {marker(opener)} {rest})?'  # GLM-4.5 begins with a newline


def _answer(rules: Rules, constraint: Constraint, reasoning: Reasoning) -> str:
    if constraint.kind == "json":
        answer = rules.json(constraint.value)
    elif constraint.kind == "choice":
        answer = rules.terminal(" | ".join(map(json.dumps, constraint.value)))
    else:
        answer = pattern(constraint.value)
    if markers.CHANNEL not in reasoning.openers:
        return answer
    content_type = f'(" "? {rules.marker(markers.CONSTRAIN)} "json")?' if constraint.kind == "json" else ""
    return f'{rules.marker(markers.CHANNEL)} "final" {content_type} {rules.marker(markers.MESSAGE)} {answer}'
