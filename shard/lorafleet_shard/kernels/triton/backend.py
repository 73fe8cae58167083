"""Runs a step as a replay of the smallest graph that holds it, or launch by launch if it is larger than all."""

from bisect import bisect_left
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.config.scratch.triton import BESIDE_TOKENS, GRAPH_TOKENS
from lorafleet_shard.kernels import Batch, Forward, Kernels, Matmul, Tail
from lorafleet_shard.kernels.affine import Extended
from lorafleet_shard.kernels.triton import quantised
from lorafleet_shard.kernels.triton.launches import TritonKernels
from lorafleet_shard.kernels.triton.plan import Plan
from lorafleet_shard.kernels.workspace import Memory
from lorafleet_shard.quantization.packed import Packed
from lorafleet_shard.segments import Ints

GRAPH_SIZES = (
    *(1, 2, 4, 8, 16, 24, 32),
    *range(48, 129, 16),
    *range(160, 257, 32),
    *range(320, 513, 64),
    *range(640, GRAPH_TOKENS + 1, 128),
)


class Variant(Enum):
    """The most that any token of a step needs."""

    BASE = auto()
    LORA = auto()
    EXTENDED = auto()


class Shape(NamedTuple):
    """Of the steps that a graph serves. One for decode alone saves an empty prefill launch in each layer."""

    tokens: int
    prefills: bool


def multiplier(weight: Tensor | Packed, bias: Tensor | None) -> Matmul:
    return quantised.multiplier(weight, bias) if isinstance(weight, Packed) else lambda x: F.linear(x, weight, bias)


class TritonBackend:
    def __init__(self, forward: Forward, memory: Memory) -> None:
        self._forward = forward
        self._memory = memory
        device = memory.device
        capacity = memory.capacity
        self._sizes = _sizes_up_to(capacity.rows + capacity.prefill_tokens)
        decode_sizes = _sizes_up_to(capacity.rows)
        shapes = [Shape(size, prefills=True) for size in self._sizes]
        shapes += [Shape(size, prefills=False) for size in decode_sizes]
        self._plans = {
            shape: Plan(memory, shape.tokens, shape.tokens <= BESIDE_TOKENS, shape.prefills) for shape in shapes
        }
        # A large graph finishes its last layer for at most one token of each row, by the largest decode's plan.
        self._tail_plan = self._plans[shapes[-1]]
        self._tail_tokens = device.zeros(self._tail_plan.tokens, dtype=torch.int64)
        self._blocks = device.zeros(capacity.rows, memory.row_blocks, dtype=torch.int32)
        self._hidden = device.zeros(self._sizes[-1], memory.model.hidden)
        self._side = device.new_stream(priority=-1)
        self._graphs: dict[tuple[Shape, Variant], Callable[[], None]] = {}

    def set_blocks(self, changes: Ints) -> None:
        rows, indexes, blocks = changes.T
        lines = self._memory.device.upload(np.array([rows * self._memory.row_blocks + indexes, blocks], np.int32))
        self._blocks.view(-1).index_put_((lines[0],), lines[1])

    def run(self, x: Tensor, batch: Batch, wanted: Ints, eager: bool) -> Tensor:
        variant = Variant.LORA if batch.slots.any() else Variant.BASE
        if self._memory.pool.has_sites[batch.slots].any():
            variant = Variant.EXTENDED
        if eager or len(x) > self._sizes[-1] or not self._graphs:
            return self._run_eagerly(x, batch, wanted, variant)
        size = self._sizes[bisect_left(self._sizes, len(x))]
        if self._has_tail(size) and len(wanted) > len(self._tail_tokens):  # as for a prompt's logprobs
            return self._run_eagerly(x, batch, wanted, variant)
        shape = Shape(size, prefills=len(x) > len(batch.rows) or variant == Variant.EXTENDED)
        return self._replay(x, batch, wanted, shape, variant)

    def capture(self) -> int:
        """Largest first, so that the smaller ones fit into its memory. The plans hold nothing but padding yet."""
        if self._memory.model.survey:  # a Transformers class waits for the device as it goes, which a graph cannot
            return 0
        for shape in sorted(self._plans, reverse=True):
            for variant in reversed(Variant):
                if shape.prefills or variant != Variant.EXTENDED:  # which is too rare to earn graphs for decode alone
                    self._graphs[shape, variant] = self._memory.device.capture(partial(self._padded, shape, variant))
        return len(self._graphs)

    def _has_tail(self, size: int) -> bool:
        return size > max(BESIDE_TOKENS, self._tail_plan.tokens)

    def _padded(self, shape: Shape, variant: Variant) -> None:
        """What a graph does: from embeddings in `_hidden` to hidden states there, of all tokens or of the tail's."""
        tail = None
        if self._has_tail(shape.tokens):
            tail = Tail(self._tail_tokens, self._kernels(self._tail_plan, variant))
        hidden = self._forward(self._hidden[: shape.tokens], self._kernels(self._plans[shape], variant), tail)
        self._hidden[: len(hidden)].copy_(hidden)

    def _replay(self, x: Tensor, batch: Batch, wanted: Ints, shape: Shape, variant: Variant) -> Tensor:
        device = self._memory.device
        has_tail = self._has_tail(shape.tokens)
        self._plans[shape].fill(batch)
        if has_tail:
            self._tail_plan.fill(_tail_batch(batch, wanted))
            device.upload(np.pad(wanted, (0, len(self._tail_tokens) - len(wanted))), into=self._tail_tokens)
        self._hidden[: len(x)].copy_(x)
        self._graphs[shape, variant]()
        if has_tail or len(wanted) == len(x):
            return self._hidden[: len(wanted)]
        return self._hidden.index_select(0, device.upload(wanted))

    def _run_eagerly(self, x: Tensor, batch: Batch, wanted: Ints, variant: Variant) -> Tensor:
        tail = None
        if 0 < len(wanted) < len(x):
            tail = Tail(self._memory.device.upload(wanted), self._eager_kernels(_tail_batch(batch, wanted), variant))
        return self._forward(x, self._eager_kernels(batch, variant), tail)[: len(wanted)]

    def _eager_kernels(self, batch: Batch, variant: Variant) -> Kernels:
        plan = Plan(self._memory, len(batch.slots), beside=False)
        plan.fill(batch)
        plan.lanes = plan.span_count  # no graph fixes the grid
        return self._kernels(plan, variant)

    def _kernels(self, plan: Plan, variant: Variant) -> Kernels:
        kernels = TritonKernels(self._memory, self._blocks, self._side, plan, adapted=variant != Variant.BASE)
        return Extended(kernels, self._memory.model) if variant == Variant.EXTENDED else kernels


def _sizes_up_to(tokens: int) -> tuple[int, ...]:
    """With the first that holds so many, if one does."""
    return GRAPH_SIZES[: bisect_left(GRAPH_SIZES, tokens) + 1]


def _tail_batch(batch: Batch, wanted: Ints) -> Batch:
    """After the last attention, all that matters of a token is its adapter."""
    none = wanted[:0]
    return Batch(
        rows=none, starts=none, counts=none, firsts=none, slots=batch.slots[wanted], positions=none, places=none
    )
