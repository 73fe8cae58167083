"""What the decoder asks of a back end. There are two: `triton` for GPUs, and `cpu`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.quantization.packed import Packed
from lorafleet_shard.segments import Ints

Matmul = Callable[[Tensor], Tensor]
LinearMethod = Callable[[Tensor | Packed, Tensor | None], Matmul]  # from a weight and a bias, in the best layout


@dataclass(frozen=True)
class Linear:
    """One to three projections of the same input, as one matrix product."""

    matmul: Matmul
    first_module: int  # the number of the first projection
    output_sizes: tuple[int, ...]


class Norm(NamedTuple):
    weight: Tensor
    affine_id: int


class Attention(NamedTuple):
    """One layer's."""

    layer: int
    window: int
    scale: float
    cap: float
    qk_norm: Norm | None = None  # its weight is (2, head size)


class LinearOutput(NamedTuple):
    """A linear layer's output is `y + delta`. Left apart, they are added by the kernel that reads them next."""

    y: Tensor
    delta: Tensor | None = None


@dataclass(frozen=True)
class BatchMetadata:
    """One step, checked, with the entries of each adapter next to each other."""

    # For each entry:
    rows: Ints
    start_positions: Ints  # the position of its first token
    query_lens: Ints
    query_start_loc: Ints  # the index of its first token
    # For each token:
    lora_slots: Ints
    positions: Ints
    slot_mapping: Ints  # where in the KV cache it goes


class Kernels(Protocol):
    """The operations of one forward pass, bound to its batch."""

    def positions(self) -> Tensor:
        """Of each token."""

    def linear(self, x: Tensor, linear: Linear) -> LinearOutput:
        """Each token through the base weights and its own adapter."""

    def gated_linear(self, x: Tensor, gate_up: Linear) -> Tensor:
        """activation(gate) * up."""

    def attend(self, qkv: LinearOutput, attention: Attention) -> Tensor:
        """Rotates queries and keys, stores keys and values, and attends to each token's past."""

    def add_norm(self, residual: Tensor, branch: LinearOutput | None, norm: Norm) -> Tensor:
        """Adds the branch to the residual in place, and returns the sum's RMS norm."""


class OutputSelection(NamedTuple):
    """The tokens whose hidden states are wanted, and the kernels for a batch of those alone."""

    tokens: Tensor
    kernels: Kernels


Forward = Callable[[Tensor, Kernels, OutputSelection | None], Tensor]


class Backend(Protocol):
    def set_blocks(self, changes: Ints) -> None:
        """Applies (row, index, block) lines to the back end's block table."""

    def run(self, x: Tensor, batch: BatchMetadata, output_indices: Ints, eager: bool) -> Tensor:
        """From embeddings, which it overwrites, to the hidden states of the tokens at `output_indices`, which rise.

        They last until the next call. `eager` rules out a graph.
        """

    def capture(self) -> int:
        """Records the graphs, and says how many."""


class EmbedAndHeadKernels(Protocol):
    """Adapters' changes to the embedding and the head. `lora_slots` has each line's adapter."""

    def adapt_embeddings(self, x: Tensor, tokens: Tensor, lora_slots: Ints) -> None:
        """In place, from the base's embeddings of these token ids to the adapters'."""

    def adapt_logits(self, logits: Tensor, hidden: Tensor, lora_slots: Ints) -> None:
        """In place, from the base head's product with `hidden` to the adapters', each within its own vocabulary."""


def expand_to_qkv(qk: Tensor, model_config: ModelConfig, value: float) -> Tensor:
    """From a vector for a query head and one for a key head to one for the whole fused projection."""
    values = qk.new_full((model_config.kv_heads * model_config.head_size,), value)
    return torch.cat([qk[0].repeat(model_config.heads), qk[1].repeat(model_config.kv_heads), values])
