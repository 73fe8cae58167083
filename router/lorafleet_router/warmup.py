"""Divides the memory limit into weights, scratch, adapters and KV, and explains the result. No I/O."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import StartError
from lorafleet_router.settings import Settings, flag, format_size

DEFAULT_FRACTION = 0.2
MAX_SLOTS = 4096
GOOD_CONTEXT, LEAST_CONTEXT = 4096, 128
# Each rung is (halvings of the step's size, halvings of the pool, the context that must fit).
# A smaller step costs the least, then a shorter context; the pool gives way last.
LADDER = [(n, 0, GOOD_CONTEXT) for n in range(4)] + [(3 + n, n, LEAST_CONTEXT) for n in range(6)]
MIB = 1 << 20


@dataclass(frozen=True)
class Budget:
    limit: int
    weights: int
    scratch: int
    adapters: int
    kv: int
    capacity: pb.Capacity
    max_input: int
    context_flag: str | None  # what to raise for a longer context; None if the model itself is the limit
    notes: tuple[str, ...]

    @property
    def total(self) -> int:
        return self.weights + self.scratch + self.adapters + self.kv

    def table(self) -> str:
        c = self.capacity
        lines = [
            ("weights", self.weights, ""),
            ("scratch", self.scratch, f"steps of {c.rows:,} rows and {c.prefill_tokens:,} prompt tokens"),
            ("adapters", self.adapters, f"{c.pages:,} pages"),
            ("KV cache", self.kv, f"{c.blocks * c.block_tokens:,} tokens; {c.context:,} for one request"),
            ("total", self.total, f"of a limit of {format_size(self.limit)}"),
        ]
        rows = (f"  {name:<9}{format_size(size):>12}  {remark}".rstrip() for name, size, remark in lines)
        return "\n".join(["Memory budget:", *rows, *(f"  Note: {note}" for note in self.notes)])


def tightest(shards: Sequence[pb.InfoReply]) -> pb.InfoReply:
    """A group has one budget, which must hold the largest needs on the smallest shard."""
    info = pb.InfoReply()
    info.CopyFrom(shards[0])
    if len(kinds := {f"{shard.dtype} on {shard.device}" for shard in shards}) > 1:
        raise StartError(f"the shards differ: {', '.join(sorted(kinds))}; set --device and --dtype")
    info.free_memory = min(shard.free_memory for shard in shards)
    info.default_memory_limit = min(shard.default_memory_limit for shard in shards)
    for name in info.sizes.DESCRIPTOR.fields_by_name:
        setattr(info.sizes, name, max(getattr(shard.sizes, name) for shard in shards))
    info.summary += f", {len(shards)} shards" * (len(shards) > 1)
    return info


def make_budget(settings: Settings, info: pb.InfoReply, extra_scratch: int = 0) -> Budget:
    """Defaults shrink until they fit. Values that the user set never do: the error says which would work.

    `extra_scratch` is what the probe found beyond the formula.
    """
    _check_lengths(settings, info)
    budget = _fit(settings, info, extra_scratch)
    if budget.total <= budget.limit <= info.free_memory:
        return budget
    if budget.limit > info.free_memory:
        problem = f"--memory-limit is {format_size(budget.limit)}, but only {format_size(info.free_memory)} is free."
    else:
        missing = format_size(budget.total - budget.limit)
        problem = f"The model ({info.summary}) does not fit: it needs {missing} more than the limit."
    raise StartError("\n".join([problem, replace(budget, notes=()).table(), *_cures(settings, info, extra_scratch)]))


def _check_lengths(settings: Settings, info: pb.InfoReply) -> None:
    total = settings.max_total_tokens or info.context
    if not 2 <= total <= info.context:
        raise StartError(
            f"--max-total-tokens is {total:,}, but must be from 2 to the model's context; "
            f"--max-total-tokens {info.context} would work"
        )
    if (settings.max_input_length or 0) >= total:
        raise StartError(
            f"--max-input-length is {settings.max_input_length:,}, which leaves no new token within the total of "
            f"{total:,}; --max-input-length {total - 1} would work"
        )
    if (settings.max_batch_total_tokens or info.block_tokens) < info.block_tokens:
        raise StartError(
            f"the KV cache needs at least one block; --max-batch-total-tokens {info.block_tokens} would work"
        )


def _fit(settings: Settings, info: pb.InfoReply, extra_scratch: int) -> Budget:
    """The first rung of the ladder that fits, or else the last."""
    for rung in LADDER:
        budget = _divide(settings, info, extra_scratch, *rung)
        if budget.total <= budget.limit:
            break
    return budget


def _divide(settings: Settings, info: pb.InfoReply, extra: int, step_cuts: int, pool_cuts: int, wanted: int) -> Budget:
    sizes, block_tokens = info.sizes, info.block_tokens
    limit = settings.memory_limit or info.default_memory_limit
    rows = settings.max_batch_size or max(1, info.default_rows >> step_cuts)
    prefill = settings.max_batch_prefill_tokens or max(block_tokens, info.default_prefill_tokens >> step_cuts)
    fraction = settings.adapter_memory_fraction
    fraction = DEFAULT_FRACTION / 2**pool_cuts if fraction is None else fraction
    pages = int(limit * fraction) // sizes.page
    scratch = extra + sizes.scratch_fixed + pages * sizes.scratch_per_page
    scratch += (rows + prefill) * sizes.scratch_per_token + rows * sizes.scratch_per_row
    room = limit - sizes.weights - scratch - pages * sizes.page

    # Each block of the longest request costs scratch as well as KV.
    block_scratch = block_tokens * sizes.scratch_per_position + rows * sizes.scratch_per_row_block
    most_blocks = (settings.max_batch_total_tokens or 1 << 30) // block_tokens
    asked = settings.max_total_tokens or info.context
    least = settings.max_total_tokens or max(wanted, (settings.max_input_length or 0) + 1)
    bounds = {
        flag("max_total_tokens") if asked < info.context else None: asked,
        flag("max_batch_total_tokens"): most_blocks * block_tokens,
        flag("memory_limit"): max(least, room // (sizes.block + block_scratch) * block_tokens),
    }
    context_flag, context = min(bounds.items(), key=lambda bound: bound[1])
    context_blocks = math.ceil(context / block_tokens)
    scratch += context_blocks * block_scratch
    room -= context_blocks * block_scratch
    # With twice what all rows can hold at once, the prefix cache has plenty too.
    blocks = max(context_blocks, min(room // sizes.block, most_blocks, 2 * rows * context_blocks))

    shrunk = [
        ("max_batch_size", info.default_rows, rows),
        ("max_batch_prefill_tokens", info.default_prefill_tokens, prefill),
        ("adapter_memory_fraction", DEFAULT_FRACTION, fraction),
    ]
    notes = [
        f"{flag(name)} shrank from {usual} to {now} to fit"
        for name, usual, now in shrunk
        if now != usual and getattr(settings, name) is None
    ]
    if context < asked:
        notes.append(f"a request may have {context:,} tokens, not {asked:,}; raise {context_flag} for more")
    if (settings.max_input_length or 0) >= context:
        notes.append(f"so a prompt may have {context - 1:,} tokens, not those of --max-input-length")
    capacity = pb.Capacity(
        rows=rows,
        prefill_tokens=prefill,
        context=context,
        block_tokens=block_tokens,
        blocks=blocks,
        pages=pages,
        slots=min(pages, MAX_SLOTS),
    )
    max_input = min(settings.max_input_length or context, context - 1)
    shares = sizes.weights, scratch, pages * sizes.page, blocks * sizes.block
    return Budget(limit, *shares, capacity, max_input, context_flag, tuple(notes))


def _cures(settings: Settings, info: pb.InfoReply, extra_scratch: int) -> Iterator[str]:
    """Changes of one flag each, all tried against the same formula."""

    def works(name: str, value: Any, free: float = info.free_memory) -> bool:
        changed = replace(settings, **{name: value})
        budget = _fit(changed, info, extra_scratch)
        leaves_a_token = (changed.max_input_length or 1) < (changed.max_total_tokens or info.context)
        return leaves_a_token and budget.total <= budget.limit <= free

    cures = []
    for name in ("max_total_tokens", "max_input_length", "max_batch_size", "max_batch_prefill_tokens"):
        halves = [value >> cuts for cuts in range(1, value.bit_length())] if (value := getattr(settings, name)) else []
        cures += [f"{flag(name)} {half}" for half in halves if works(name, half)][:1]
    lower = (n / 100 for n in range(int(100 * (settings.adapter_memory_fraction or 0)) - 1, 0, -1))
    cures += [f"--adapter-memory-fraction {f}" for f in lower if works("adapter_memory_fraction", f)][:1]

    limits = (math.ceil(info.sizes.weights * 1.02**n / MIB) for n in range(600))
    needed = next((limit for limit in limits if works("memory_limit", limit * MIB, math.inf)), None)
    if needed and needed * MIB <= info.free_memory:
        cures.append(f"--memory-limit {needed}MiB")
    if cures:
        yield "Any one of these would work: " + "; ".join(cures)
    elif needed:
        yield f"--memory-limit {needed}MiB would work where that much is free; here {format_size(info.free_memory)} is."
    else:
        yield "No one change would work. Leave the memory and batch flags out: their defaults shrink to fit."
    if info.dtype == "float32":
        yield "--dtype bfloat16 would halve the weights."
    if info.sizes.weights > info.free_memory / 2:
        yield "More shards (--num-shard) would share the weights out, and --quantize would shrink them."
