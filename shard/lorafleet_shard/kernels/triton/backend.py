"""Runs a step as a replay of the smallest graph that holds it, or launch by launch if it is larger than all."""

from bisect import bisect_left
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from lorafleet_shard.kernels import Batch, Forward, Ints, Kernels, Product, Tail
from lorafleet_shard.kernels.extended import Extended
from lorafleet_shard.kernels.memory import Memory
from lorafleet_shard.kernels.triton import pointwise, quantised
from lorafleet_shard.kernels.triton.launches import TritonKernels
from lorafleet_shard.kernels.triton.plan import Plan
from lorafleet_shard.models.scratch.triton import GRAPH_TOKENS
from lorafleet_shard.quantised.packed import Packed

GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, *range(48, 129, 16), *range(160, 257, 32), *range(320, GRAPH_TOKENS + 1, 64))


class Variant(Enum):
    """The most that any token of a step needs."""

    BASE = auto()
    LORA = auto()
    EXTENDED = auto()


def multiplier(weight: Tensor | Packed, bias: Tensor | None) -> Product:
    return quantised.multiplier(weight, bias) if isinstance(weight, Packed) else lambda x: F.linear(x, weight, bias)


class TritonBackend:
    def __init__(self, forward: Forward, memory: Memory) -> None:
        self._forward, self._memory = forward, memory
        device, capacity = memory.device, memory.capacity
        self._sizes = GRAPH_SIZES[: bisect_left(GRAPH_SIZES, capacity.rows + capacity.prefill_tokens) + 1]
        self._plans = {size: Plan(memory, size, beside=True) for size in self._sizes}
        self._blocks = device.zeros(capacity.rows, memory.row_blocks, dtype=torch.int32)
        self._hidden = device.zeros(self._sizes[-1], memory.model.hidden)
        self._side = device.new_stream(priority=-1)
        self._graphs: dict[tuple[int, Variant], Callable[[], None]] = {}

    def set_blocks(self, changes: Ints) -> None:
        rows, indexes, blocks = changes.T
        lines = self._memory.device.upload(np.array([rows * self._memory.row_blocks + indexes, blocks], np.int32))
        self._blocks.view(-1).index_put_((lines[0],), lines[1])

    def run(self, x: Tensor, batch: Batch, wanted: Ints, eager: bool) -> Tensor:
        count, variant = len(x), Variant.LORA if batch.slots.any() else Variant.BASE
        if self._memory.pool.has_sites[batch.slots].any():
            variant = Variant.EXTENDED
        tokens = self._memory.device.upload(wanted) if len(wanted) < count else None
        if eager or count > self._sizes[-1] or not self._graphs:
            tail = None
            if tokens is not None and len(wanted):
                nothing = wanted[:0]
                rest = Batch(nothing, nothing, nothing, nothing, batch.slots[wanted], nothing, nothing)
                tail = Tail(tokens, self._in_line(rest, variant))
            return self._forward(x, self._in_line(batch, variant), tail)[: len(wanted)]
        size = self._sizes[bisect_left(self._sizes, count)]
        self._plans[size].fill(batch)
        self._hidden[:count].copy_(x)
        self._graphs[size, variant]()
        return self._hidden[:count] if tokens is None else self._hidden.index_select(0, tokens)

    def noise(self, keys: Ints, vocab: int) -> Tensor:
        device = self._memory.device
        out = torch.empty(len(keys), vocab, dtype=torch.float32, device=device.where)
        pointwise.noise[triton.cdiv(vocab, 1024), len(keys)](device.upload(keys), out, vocab, 1024)
        return out

    def capture(self) -> int:
        """Largest first, so that the smaller ones fit into its memory. The plans hold nothing but padding yet."""
        if self._memory.model.survey:  # a Transformers class waits for the device as it goes, which a graph cannot
            return 0
        for size in reversed(self._sizes):
            for variant in reversed(Variant):
                self._graphs[size, variant] = self._memory.device.capture(partial(self._padded, size, variant))
        return len(self._graphs)

    def _padded(self, size: int, variant: Variant) -> None:
        hidden = self._hidden[:size]
        hidden.copy_(self._forward(hidden, self._kernels(self._plans[size], variant), None))

    def _in_line(self, batch: Batch, variant: Variant) -> Kernels:
        plan = Plan(self._memory, len(batch.slots), beside=False)
        plan.fill(batch)
        return self._kernels(plan, variant)

    def _kernels(self, plan: Plan, variant: Variant) -> Kernels:
        kernels = TritonKernels(self._memory, self._blocks, self._side, plan, adapted=variant != Variant.BASE)
        return Extended(kernels, self._memory.model) if variant == Variant.EXTENDED else kernels
