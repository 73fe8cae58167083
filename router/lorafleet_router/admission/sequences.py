"""From a checked request and its prompts' tokens to the sequences that the scheduler runs."""

import random
from array import array
from collections.abc import Iterator

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.admission.tenants import Tenant
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Request
from lorafleet_router.scheduler.sequence import BASE, Adapter, Sequence
from lorafleet_router.text.chat_config import ChatConfig

SEED_STRIDE = 0xD1B54A32D192ED03  # between choices; odd and large, so that neighbouring seeds share none


def choices(
    request: Request,
    tokens: "array[int]",
    new: int,
    adapter: Adapter,
    conventions: ChatConfig,
    grammar: pb.Grammar | None,
    tenant: Tenant,
    ids: Iterator[int],
) -> list[Sequence]:
    """The `n` sequences of one prompt, each of up to `new` tokens."""
    if request.min_tokens > new:
        raise RequestError(400, f"min_tokens is {request.min_tokens}, but there is room for only {new:,}", "min_tokens")
    # A grammar can only end with an end token, so it overrules ignore_eos.
    own_ends = () if request.ignore_eos and not grammar else conventions.end_tokens
    ends = frozenset(token for token in (*own_ends, *request.stop_token_ids) if 0 <= token < conventions.vocab)
    invoked = conventions.invocation and not request.always_adapted
    if (start := last_occurrence(conventions.invocation, tokens) if invoked else 0) < 0:
        adapter, start = BASE, 0  # activated LoRA that is never invoked is the base
    seed = random.getrandbits(64) if request.seed is None else request.seed
    rules = _rules(request, len(tokens), ends, grammar)
    samplings = (_sampling(request, (seed + i * SEED_STRIDE) % 2**64, conventions.vocab) for i in range(request.n))
    group = [
        Sequence(next(ids), adapter, tokens[:], len(tokens) + new, s, ends, start, tenant.name, tenant.weight, rules)
        for s in samplings
    ]
    if request.echo and request.logprobs is not None:
        group[0].scores = pb.Scores()
    return group


def last_occurrence(wanted: tuple[int, ...], tokens: "array[int]") -> int:
    """-1 if there is none. A match of the bytes counts only where a token begins."""
    pattern = array("i", wanted).tobytes()
    data = tokens.tobytes()
    at = data.rfind(pattern)
    while at > 0 and at % tokens.itemsize:
        at = data.rfind(pattern, 0, at + len(pattern) - 1)
    return at // tokens.itemsize


def _sampling(request: Request, seed: int, vocab: int) -> pb.Sampling:
    return pb.Sampling(
        temperature=request.temperature,
        top_k=request.top_k if 0 < request.top_k < vocab else 0,
        top_p=request.top_p,
        min_p=request.min_p,
        typical_p=max(request.typical_p, 1e-30) if request.typical_p < 1 else 0,  # less would round to "off"
        seed=seed,
        logprobs=request.logprobs is not None,
        top_logprobs=request.logprobs,
    )


def _rules(request: Request, prompt_tokens: int, ends: frozenset[int], grammar: pb.Grammar | None) -> pb.Rules | None:
    """None if the request has none, so that its row costs the shard nothing more."""
    rules = pb.Rules(
        repetition_penalty=0 if request.repetition_penalty == 1 else request.repetition_penalty,
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        biased_tokens=request.logit_bias.keys(),
        biases=request.logit_bias.values(),
        min_tokens=request.min_tokens,
        grammar=grammar,
    )
    if not rules.ByteSize():
        return None
    rules.MergeFrom(pb.Rules(prompt_tokens=prompt_tokens, end_tokens=ends))
    return rules
