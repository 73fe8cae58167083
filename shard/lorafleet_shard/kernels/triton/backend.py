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

from lorafleet_shard.config.scratch.triton import GRAPH_TOKENS, OVERLAP_TOKENS
from lorafleet_shard.kernels import BatchMetadata, ForwardModel, Kernels, Matmul, OutputSelection
from lorafleet_shard.kernels.affine import AffineKernels
from lorafleet_shard.kernels.triton import quantized
from lorafleet_shard.kernels.triton.launches import TritonKernels
from lorafleet_shard.kernels.triton.plan import Plan
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.quantization.weight import QuantizedWeight
from lorafleet_shard.segments import Ints

GRAPH_SIZES = (
    *(1, 2, 4, 8, 16, 24, 32),
    *range(48, 129, 16),
    *range(160, 257, 32),
    *range(320, 513, 64),
    *range(640, GRAPH_TOKENS + 1, 128),
)


class Variant(Enum):
    """Which kernels a step needs for its adapters: none, LoRA's, or LoRA's and those for affines."""

    BASE = auto()
    LORA = auto()
    AFFINE = auto()


class Shape(NamedTuple):
    """The steps that a graph serves. A graph for decode alone saves an empty prefill launch in each layer."""

    tokens: int
    prefills: bool


def linear_method(weight: Tensor | QuantizedWeight, bias: Tensor | None) -> Matmul:
    return (
        quantized.make_matmul(weight, bias)
        if isinstance(weight, QuantizedWeight)
        else lambda x: F.linear(x, weight, bias)
    )


class TritonBackend:
    """The `Backend` for a GPU. It captures a CUDA graph for each `Shape` and `Variant` at start."""

    def __init__(self, model: ForwardModel, workspace: Workspace) -> None:
        self._model = model
        self._workspace = workspace
        device = workspace.device
        capacity = workspace.capacity
        self._sizes = _sizes_up_to(capacity.rows + capacity.prefill_tokens)
        decode_sizes = _sizes_up_to(capacity.rows)
        shapes = [Shape(size, prefills=True) for size in self._sizes]
        shapes += [Shape(size, prefills=False) for size in decode_sizes]
        self._plans = {
            shape: Plan(workspace, shape.tokens, shape.tokens <= OVERLAP_TOKENS, shape.prefills) for shape in shapes
        }
        # A large graph finishes its last layer for at most one token of each row, by the largest decode's plan.
        self._selection_plan = self._plans[shapes[-1]]
        self._selection_tokens = device.zeros(self._selection_plan.tokens, dtype=torch.int64)
        self._block_table = device.zeros(capacity.rows, workspace.max_blocks_per_row, dtype=torch.int32)
        self._hidden = device.zeros(self._sizes[-1], workspace.model_config.hidden_size)
        self._lora_stream = device.new_stream(priority=-1)
        self._graphs: dict[tuple[Shape, Variant], Callable[[], None]] = {}

    def set_blocks(self, changes: Ints) -> None:
        rows, indexes, blocks = changes.T
        flat_indexes = rows * self._workspace.max_blocks_per_row + indexes
        uploaded = self._workspace.device.upload(np.array([flat_indexes, blocks], np.int32))
        self._block_table.view(-1).index_put_((uploaded[0],), uploaded[1])

    def run(self, x: Tensor, batch: BatchMetadata, output_indices: Ints, eager: bool) -> Tensor:
        variant = Variant.LORA if batch.lora_slots.any() else Variant.BASE
        if self._workspace.pool.has_affines[batch.lora_slots].any():
            variant = Variant.AFFINE
        if eager or len(x) > self._sizes[-1] or not self._graphs:
            return self._run_eagerly(x, batch, output_indices, variant)
        size = self._sizes[bisect_left(self._sizes, len(x))]
        # A large graph gives the hidden states of only one token in each row, and a prompt's logprobs need more.
        if self._has_selection(size) and len(output_indices) > len(self._selection_tokens):
            return self._run_eagerly(x, batch, output_indices, variant)
        shape = Shape(size, prefills=len(x) > len(batch.rows) or variant == Variant.AFFINE)
        return self._replay(x, batch, output_indices, shape, variant)

    def capture(self) -> int:
        """Largest first, so that the smaller ones fit into its memory. The plans hold nothing but padding yet."""
        # A Transformers class waits for the device as it goes, which a graph cannot do.
        if self._workspace.model_config.transformers_info:
            return 0
        for shape in sorted(self._plans, reverse=True):
            for variant in reversed(Variant):
                if shape.prefills or variant != Variant.AFFINE:  # which is too rare to earn graphs for decode alone
                    self._graphs[shape, variant] = self._workspace.device.capture(partial(self._padded, shape, variant))
        return len(self._graphs)

    def _has_selection(self, size: int) -> bool:
        return size > max(OVERLAP_TOKENS, self._selection_plan.tokens)

    def _padded(self, shape: Shape, variant: Variant) -> None:
        """What a graph does: from embeddings in `_hidden` to hidden states there, of all tokens or of a selection."""
        selection = None
        if self._has_selection(shape.tokens):
            selection = OutputSelection(self._selection_tokens, self._kernels(self._selection_plan, variant))
        hidden = self._model.forward(
            self._hidden[: shape.tokens], self._kernels(self._plans[shape], variant), selection
        )
        self._hidden[: len(hidden)].copy_(hidden)

    def _replay(self, x: Tensor, batch: BatchMetadata, output_indices: Ints, shape: Shape, variant: Variant) -> Tensor:
        device = self._workspace.device
        has_selection = self._has_selection(shape.tokens)
        self._plans[shape].fill(batch)
        if has_selection:
            self._selection_plan.fill(_selection_batch(batch, output_indices))
            padding = len(self._selection_tokens) - len(output_indices)
            device.upload(np.pad(output_indices, (0, padding)), into=self._selection_tokens)
        self._hidden[: len(x)].copy_(x)
        self._graphs[shape, variant]()
        if has_selection or len(output_indices) == len(x):
            return self._hidden[: len(output_indices)]
        return self._hidden.index_select(0, device.upload(output_indices))

    def _run_eagerly(self, x: Tensor, batch: BatchMetadata, output_indices: Ints, variant: Variant) -> Tensor:
        selection = None
        if 0 < len(output_indices) < len(x):
            selection = OutputSelection(
                self._workspace.device.upload(output_indices),
                self._eager_kernels(_selection_batch(batch, output_indices), variant),
            )
        return self._model.forward(x, self._eager_kernels(batch, variant), selection)[: len(output_indices)]

    def _eager_kernels(self, batch: BatchMetadata, variant: Variant) -> Kernels:
        plan = Plan(self._workspace, len(batch.lora_slots), overlap=False)
        plan.fill(batch)
        plan.lanes = plan.span_count  # no graph fixes the grid
        return self._kernels(plan, variant)

    def _kernels(self, plan: Plan, variant: Variant) -> Kernels:
        kernels = TritonKernels(
            self._workspace, self._block_table, self._lora_stream, plan, has_lora=variant != Variant.BASE
        )
        return AffineKernels(kernels, self._workspace.model_config) if variant == Variant.AFFINE else kernels


def _sizes_up_to(tokens: int) -> tuple[int, ...]:
    """The graph sizes up to and including the first that holds so many tokens, or all if none does."""
    return GRAPH_SIZES[: bisect_left(GRAPH_SIZES, tokens) + 1]


def _selection_batch(batch: BatchMetadata, output_indices: Ints) -> BatchMetadata:
    """After the last attention, all that matters of a token is its adapter."""
    none = output_indices[:0]
    return BatchMetadata(
        rows=none,
        start_positions=none,
        query_lens=none,
        query_start_loc=none,
        lora_slots=batch.lora_slots[output_indices],
        positions=none,
        slot_mapping=none,
    )
