"""The checks of a request that need neither its adapter nor its tokens."""

import re

from lorafleet_proto import MAX_TOP_LOGPROBS
from lorafleet_router.errors import RequestError, quoted
from lorafleet_router.request import Blend, Chat, Request, Tools

MAX_TEMPERATURE = 1e6
MAX_STOPS = 32
MAX_STOP_LENGTH = 1024
MAX_MESSAGES = 10_000
MAX_NAME_LENGTH = 1024
MAX_BLENDED = 8
MAX_N = 128
MAX_PROMPTS = 2048
MAX_LISTED_TOKENS = 1024
MAX_TOOLS = 512
MAX_CHOICE_TEXTS = 10_000
TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,128}"


def check(request: Request) -> None:
    r = request
    length = request.max_tokens
    biases = request.logit_bias.values()
    bias = next((bias for bias in biases if not -100 <= bias <= 100), None)
    for field, value, valid, expected in (
        ("max_tokens", length, length is None or 1 - r.echo <= length < 2**63, "at least 1, and within the context"),
        ("min_tokens", r.min_tokens, r.min_tokens >= 0, "at least 0"),
        ("n", r.n, 1 <= r.n <= MAX_N, f"from 1 to {MAX_N}"),
        ("temperature", r.temperature, 0 <= r.temperature <= MAX_TEMPERATURE, "from 0 to 1,000,000"),
        ("top_p", r.top_p, 0 < r.top_p <= 1, "above 0 and at most 1"),
        ("typical_p", r.typical_p, 0 < r.typical_p <= 1, "above 0 and at most 1"),
        ("min_p", r.min_p, 0 <= r.min_p <= 1, "from 0 to 1"),
        ("top_k", r.top_k, r.top_k >= -1, "at least 1, or 0 or -1 for no limit"),
        ("seed", r.seed, -(2**63) <= (r.seed or 0) < 2**64, "a 64-bit integer"),
        ("repetition_penalty", r.repetition_penalty, 1e-3 <= r.repetition_penalty <= 1e3, "from 0.001 to 1,000"),
        ("frequency_penalty", r.frequency_penalty, -2 <= r.frequency_penalty <= 2, "from -2 to 2"),
        ("presence_penalty", r.presence_penalty, -2 <= r.presence_penalty <= 2, "from -2 to 2"),
        ("logit_bias", bias, bias is None, "from -100 to 100"),
        ("truncate", r.truncate, r.truncate is None or r.truncate >= 1, "at least 1"),
    ):
        if not valid:
            raise RequestError(400, f"{r.name(field)} is {value}, but must be {expected}", r.name(field))
    choice = r.constraint.value if r.constraint and r.constraint.kind == "choice" else [""]
    names = r.model.names if isinstance(r.model, Blend) else (r.model or "",)
    for field, what, amount, least, most in (
        ("prompt", "prompts", len(r.prompts), 1, MAX_PROMPTS),
        *(("prompt", "messages", len(p.messages), 1, MAX_MESSAGES) for p in r.prompts if isinstance(p, Chat)),
        ("constraint", "texts", len(choice), 1, MAX_CHOICE_TEXTS),
        ("logprobs", "alternatives", r.logprobs or 0, 0, MAX_TOP_LOGPROBS),
        ("model", "adapters", len(names), 1, MAX_BLENDED),
        ("model", "characters", max(map(len, names), default=0), 0, MAX_NAME_LENGTH),
        ("logit_bias", "tokens", len(biases), 0, MAX_LISTED_TOKENS),
        ("stop_token_ids", "tokens", len(r.stop_token_ids), 0, MAX_LISTED_TOKENS),
        ("tools", "tools", len(r.tools.functions) if r.tools else 1, 1, MAX_TOOLS),
        ("stop", "strings", len(r.stop), 0, MAX_STOPS),
        *(("stop", "characters in a string", len(stop), 1, MAX_STOP_LENGTH) for stop in r.stop[:MAX_STOPS]),
    ):
        if not least <= amount <= most:
            name = r.name(field)
            raise RequestError(400, f"{name} has {amount:,} {what}, but must have from {least} to {most:,}", name)
    if r.tools:
        _check_tools(r.tools)


def check_tokens(name: str, ids: list[int], vocab: int) -> None:
    for extreme in (min(ids), max(ids)) if ids else ():
        if not 0 <= extreme < vocab:
            raise RequestError(400, f"{name} has token id {extreme}, outside the vocabulary of {vocab:,}", name)


def _check_tools(tools: Tools) -> None:
    names = [function["name"] for function in tools.functions]
    for name in names:
        if not re.fullmatch(TOOL_NAME, name) or names.count(name) > 1:
            message = f"tools has the name {quoted(name)}, but each must be unique and match {TOOL_NAME}"
            raise RequestError(400, message, "tools")
    if tools.name is not None and tools.name not in names:
        raise RequestError(400, f"tool_choice names {quoted(tools.name)}, which is not among the tools", "tool_choice")
