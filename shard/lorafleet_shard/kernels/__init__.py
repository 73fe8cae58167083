"""The interface between a model and a back end's kernels. There are two back ends: `triton` for GPUs, and `cpu`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lorafleet_shard.config.layer import AttentionShape
from lorafleet_shard.quantization.weight import QuantizedWeight
from lorafleet_shard.segments import Ints

Matmul = Callable[[Tensor], Tensor]  # x @ weight.T + bias, from (tokens, inputs) to (tokens, outputs)
# Makes a `Matmul` from a weight and a bias, and lays the weight out as its back end reads it fastest.
LinearMethod = Callable[[Tensor | QuantizedWeight, Tensor | None], Matmul]


@dataclass(frozen=True)
class Linear:
    """One to three projections of the same input, fused into one matmul."""

    matmul: Matmul
    first_module: int  # the module id of the first projection; the others follow it
    output_sizes: tuple[int, ...]


class Norm(NamedTuple):
    """An RMS norm, with the id under which adapters keep their changes to it."""

    weight: Tensor
    affine_id: int


class Attention(NamedTuple):
    """All that the kernels need to know of one layer's attention."""

    layer: int  # selects the KV cache and the RoPE table in the `Workspace`
    shape: AttentionShape
    sliding_window: int  # 0 for none
    scale: float  # multiplies the scores
    softcap: float  # of the scores; 0 for none
    qk_norm: Norm | None = None  # its weight is (2, head_dim): for the queries, then for the keys


class LinearOutput(NamedTuple):
    """A linear layer's output, `y + delta`. A separate LoRA delta is added by the kernel that reads it next."""

    y: Tensor
    delta: Tensor | None = None


@dataclass(frozen=True)
class BatchMetadata:
    """Where the tokens of one step belong. Every index is checked, and the entries of an adapter are adjacent.

    An entry is the new tokens of one sequence: a chunk of its prompt, or the one token that it decodes.
    """

    # For each entry:
    rows: Ints  # its row of the block table
    start_positions: Ints  # the position of its first token in its sequence
    query_lens: Ints  # how many tokens it has
    query_start_loc: Ints  # the index of its first token in the step
    # For each token:
    lora_slots: Ints  # its adapter's slot in the LoRA pool
    positions: Ints
    slot_mapping: Ints  # the slot of the KV cache that takes its key and value


class Kernels(Protocol):
    """The operations of one forward pass, bound to its batch. Activations are (tokens, width)."""

    def positions(self) -> Tensor:
        """Each token's position in its sequence."""

    def linear(self, x: Tensor, linear: Linear) -> LinearOutput:
        """Takes each token through the base weights and through its own adapter."""

    def gated_linear(self, x: Tensor, gate_up: Linear) -> Tensor:
        """The first half of a gated MLP: `linear`, and then activation(gate) * up."""

    def attend(self, qkv: LinearOutput, attention: Attention) -> Tensor:
        """Applies RoPE, stores the keys and values in the cache, and runs paged attention over each token's past."""

    def add_norm(self, residual: Tensor, branch: LinearOutput | None, norm: Norm) -> Tensor:
        """Adds the branch to the residual in place, and returns the sum's RMS norm."""


class OutputSelection(NamedTuple):
    """The tokens whose hidden states are wanted. After its last attention, a model may go on with these alone."""

    tokens: Tensor  # their indices in the step
    kernels: Kernels  # bound to a batch of only these tokens


class ForwardModel(Protocol):
    """What a back end needs of a model."""

    # Whether `forward` runs PyTorch's operators between the kernels, as collectives and a Transformers class do.
    uses_torch_ops: bool

    def forward(self, residual: Tensor, kernels: Kernels, selection: OutputSelection | None = None) -> Tensor:
        """From embeddings, which it may overwrite, to hidden states. Both are (tokens, hidden_size)."""


class Backend(Protocol):
    """Runs a model's forward pass for each step, as a replay of a graph where it can."""

    def set_blocks(self, changes: Ints) -> None:
        """Writes to the back end's block table. Each change is (row, index in the row, block)."""

    def run(self, x: Tensor, batch: BatchMetadata, output_indices: Ints, eager: bool) -> Tensor:
        """From embeddings, which it overwrites, to the hidden states of the tokens at `output_indices`, which rise.

        The result is valid until the next call. `eager` rules out a graph.
        """

    def capture(self) -> int:
        """Records the graphs, and returns how many there are."""


class EmbedAndHeadKernels(Protocol):
    """Applies adapters' changes to the embedding and the head. `lora_slots` has each token's adapter."""

    def adapt_embeddings(self, x: Tensor, tokens: Tensor, lora_slots: Ints) -> None:
        """In place, turns the base model's embeddings of these token ids into the adapters'."""

    def adapt_logits(self, logits: Tensor, hidden: Tensor, lora_slots: Ints) -> None:
        """In place, turns the base model's logits for `hidden` into the adapters', each within its own vocabulary."""


def expand_to_qkv(qk: Tensor, shape: AttentionShape, value: float) -> Tensor:
    """From (2, head_dim) to (qkv_size,): `qk[0]` for each query head, `qk[1]` for each key head, then `value`."""
    values = qk.new_full((shape.num_kv_heads * shape.head_dim,), value)
    return torch.cat([qk[0].repeat(shape.num_heads), qk[1].repeat(shape.num_kv_heads), values])
