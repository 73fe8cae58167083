"""Works out where reasoning may stand in one request's answer, from --reasoning-parser, the template and the prompt.

Many chat templates end the prompt with the opening marker, so that the answer begins inside the reasoning. The parser
and the grammar both follow the `Reasoning` that is made here, so they agree on where the reasoning ends.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lorafleet_router.config import REASONING_PARSERS
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Chat, Request
from lorafleet_router.text.answer.markers import CHANNEL, CLOSERS, GEMMA_CHANNEL, LABELS, OPENERS, REASONING_MARKERS
from lorafleet_router.text.tokenizer import Tokenizer

GENERATION_PROMPT_TOKENS = 64  # more than any template writes to open the assistant's turn


class Reasoning(NamedTuple):
    """Where reasoning may stand in an answer, and what becomes of it."""

    is_separate: bool = False  # it has a field of its own; otherwise it stays in the text, and only hides calls
    opened: str | None = None  # the marker of the reasoning that the prompt leaves open
    # The markers with which the answer may begin separate reasoning. Harmony's is CHANNEL.
    openers: tuple[str, ...] = ()
    is_continued: bool = False  # the prompt ends in the middle of the assistant's message
    has_grammar: bool = False  # so it comes at most once, before all else, and `openers` has at most one marker
    exact_gap: str | None = None  # the newlines after it, where the text's own first newlines must be told from them


NO_REASONING = Reasoning()


def reasoning_of(
    request: Request, prompt: Sequence[int], parser: str, template: str, tokenizer: Tokenizer
) -> Reasoning:
    """`parser` is a value of --reasoning-parser."""
    chat = request.prompts[0]
    if not isinstance(chat, Chat):
        return NO_REASONING
    tool_choice = request.tools.choice if request.tools else "none"
    constraint = request.params.constraint
    has_grammar = constraint is not None or tool_choice == "required"
    if parser == "none":
        if not request.include_reasoning:
            message = "include_reasoning is false, but reasoning is part of the text; set --reasoning-parser"
            raise RequestError(400, message, "include_reasoning")
        # Only calls need to know of reasoning. A grammar holds from the first token, whatever the prompt has opened.
        if tool_choice == "none" or has_grammar:
            return NO_REASONING
        return Reasoning(opened=_opened_by_prompt(chat, _prompt_end(chat, prompt, tokenizer)))

    prompt_end = _prompt_end(chat, prompt, tokenizer)
    opened = _opened_by_prompt(chat, prompt_end)
    openers = (CHANNEL, *OPENERS) if parser == "auto" else (REASONING_PARSERS[parser],)
    if opened and opened not in openers:
        opened = None
    exact_gap = None
    if has_grammar:
        if parser == "auto":
            openers = tuple(opener for opener in openers if opener in template)[:1]
        openers = () if opened else tuple(opener for opener in openers if _may_open(opener, chat, prompt_end))
        marker = opened or next(iter(openers), None)
        if marker in CLOSERS and constraint and constraint.kind != "json":
            exact_gap = _gap_after(CLOSERS[marker], template)
    return Reasoning(
        is_separate=True,
        opened=opened,
        openers=openers,
        is_continued=chat.continues,
        has_grammar=has_grammar,
        exact_gap=exact_gap,
    )


def _may_open(opener: str, chat: Chat, prompt_end: str) -> bool:
    """Whether a grammar should leave room for reasoning that the prompt has not opened."""
    if chat.continues:
        return False
    if opener == CHANNEL:  # Harmony has no switch
        return True
    is_enabled = chat.variables.get("enable_thinking", opener != GEMMA_CHANNEL)  # Gemma reasons only when asked to
    return bool(is_enabled) and not prompt_end.rstrip().endswith(CLOSERS[opener])


def _gap_after(closer: str, template: str) -> str:
    """The newlines that the template writes after reasoning. In its source, a newline is usually an escape."""
    gaps = re.findall(re.escape(closer) + r"((?:\\n){0,2})", template)
    return max(gaps, default="").replace("\\n", "\n")


def _opened_by_prompt(chat: Chat, prompt_end: str) -> str | None:
    """The marker of the reasoning that this chat's prompt leaves open, if it does.

    Only the template or an unfinished message of the assistant's can open it. A user who mentions a marker does not.
    """
    opener = max(OPENERS, key=prompt_end.rfind)
    if prompt_end.rfind(opener) <= prompt_end.rfind(CLOSERS[opener]):  # it is closed, or both are absent
        return None
    if chat.continues or prompt_end.rstrip().endswith(opener + LABELS.get(opener, "")):
        return opener
    # The template may have begun the reasoning with words of its own. But one without special tokens between its turns
    # also leaves the end of the conversation in `prompt_end`.
    mentioned = any(opener in str(message) for message in chat.messages if message["role"] != "assistant")
    return None if mentioned else opener


def _prompt_end(chat: Chat, prompt: Sequence[int], tokenizer: Tokenizer) -> str:
    """The prompt's text after its last special token that is no marker of reasoning."""
    tokens = prompt if chat.continues else prompt[-GENERATION_PROMPT_TOKENS:]
    for position in reversed(range(len(tokens))):
        token = tokens[position]
        if tokenizer.is_special(token) and tokenizer.token_text(token) not in REASONING_MARKERS:
            tokens = tokens[position + 1 :]
            break
    return tokenizer.decode(list(tokens), continues=True, special=True)
