"""The interface between a model and a back end's kernels. There are two back ends: `triton` for GPUs, and `cpu`.

A model owns its weights and the order of its operations. A back end owns all that depends on the device or on the
batch: paged attention, each token's own LoRA, and graphs. It provides four things:

    LinearMethod         at load, turns each base weight into a `Matmul`
    Backend              for each step, plans the batch and calls the model's `forward`, or replays a graph of that call
    Kernels              the operations that `forward` is written in, bound to that step's batch
    EmbedAndHeadKernels  adapters' changes to the embedding and the LM head, before and after the forward pass

A `sampling.SamplingKernel` then draws the tokens. `runner.model_runner.choose_backend` chooses the back end, and
`warmup.self_check.reference` has the `Kernels` in plain PyTorch, which is the shortest account of what they compute.

A step's tokens lie end to end with no padding between sequences, and prefill and decode are mixed (continuous
batching). On a GPU, no operation may wait for the device: the next step is launched while this one runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lorafleet_shard.config.experts import ExpertsConfig
from lorafleet_shard.config.layer import AttentionShape
from lorafleet_shard.config.recurrent import RecurrentShape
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
    output_sizes: tuple[int, ...]  # of each projection; their outputs lie side by side


@dataclass(frozen=True)
class ExpertLinear:
    """One or two projections of the same input, for each of a layer's routed experts."""

    matmul: Matmul  # only `Kernels.experts` runs it. Its weight and its bias have the experts one after the other
    expert_rows: int  # from one expert's first row of those to the next one's
    first_module: int  # the module id of the first projection; the other follows it
    projections: int
    outputs: int  # of each projection; their outputs lie side by side


@dataclass(frozen=True)
class Experts:
    """The routed experts of one layer."""

    config: ExpertsConfig
    gate_up_proj: ExpertLinear  # only up, if the activation has no gate
    down_proj: ExpertLinear
    choice_bias: Tensor | None = None  # this and the next are (experts,) in float32; see `RouterConfig`
    expert_scales: Tensor | None = None


class Norm(NamedTuple):
    """An RMSNorm, with the id under which adapters keep their changes to it."""

    weight: Tensor  # (hidden_size,)
    affine_id: int  # see `affine`
    input_scale: Tensor | None = None  # (1,) in float32: `add_norm` multiplies the residual by it before the norm


class Attention(NamedTuple):
    """All that the kernels need to know of one layer's attention."""

    layer: int  # selects the KV cache and the RoPE table in the `Workspace`
    shape: AttentionShape
    sliding_window: int  # in tokens; 0 for none
    scale: float  # multiplies the scores before the softmax
    softcap: float  # the scores become softcap * tanh(score / softcap), as in Gemma 2; 0 for none
    qk_norm: Norm | None = None  # its weight is (2, head_dim): for the queries, then for the keys
    value_norm: bool = False  # each head of the values gets an RMSNorm with no weight
    shares_kv: bool = False  # the layer has only queries. `layer` is then the earlier one whose KV cache it reads
    sinks: Tensor | None = None  # (num_heads,) in float32: a score that joins each softmax, but has no value

    @property
    def projected_shape(self) -> AttentionShape:
        """The heads that the fused projection gives."""
        return self.shape._replace(num_kv_heads=0) if self.shares_kv else self.shape


class LatentAttention(NamedTuple):
    """All that the kernels need to know of one layer's latent attention; see `models.latent_attention`."""

    layer: int
    shape: AttentionShape  # its one KV head is the latent, followed by the RoPE key
    scale: float
    rope_interleave: bool
    module: int  # the id of kv_b_proj, whose rows for each head are in these two:
    key_weight: Tensor  # (num_heads, key_size, latent_size)
    value_weight: Tensor  # (num_heads, latent_size, value_size)

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """(num_heads, key_size, value_size, latent_size, rope_size). `key_size` leaves out the part with RoPE."""
        num_heads, key_size, latent_size = self.key_weight.shape
        return num_heads, key_size, self.value_weight.shape[2], latent_size, self.shape.head_dim - latent_size


class Recurrence(NamedTuple):
    """All that the kernels need to know of one layer's gated DeltaNet or Mamba-2. Its tensors are in float32.

    Queries, keys and values first go through a causal convolution and SiLU. Each value head then has a state S of
    (key_dim, value_dim). A token has the time step t = softplus(a + time_step_bias), and S decays by exp(-rate * t).

                With the delta rule (gated DeltaNet)                 Without it (Mamba-2)
        write   S += outer(k, sigmoid(b) * (v - k @ S))              S += outer(k, t * v)
        read    y = q @ S / sqrt(key_dim), with q and k of length 1  y = q @ S + skip * v
        output  RMSNorm(y) * SiLU(z), for each value head            RMSNorm(y * SiLU(z)), for each key head
    """

    layer: int  # selects the states in the `Workspace`
    shape: RecurrentShape
    delta_rule: bool
    conv_weight: Tensor  # (conv_width, channels), the oldest token's first
    conv_bias: Tensor | None  # (channels,)
    decay_rates: Tensor  # (num_value_heads,), as are the next two
    time_step_bias: Tensor
    skip: Tensor | None
    norm: Norm  # its weight is (value_size,), in the model's dtype

    @property
    def norm_group_size(self) -> int:
        """The outputs that are normalised together."""
        return self.shape.value_dim * (1 if self.delta_rule else self.shape.values_per_key)


class LinearOutput(NamedTuple):
    """A linear layer's output, `y + delta`. A separate LoRA delta is added by the kernel that reads it next."""

    y: Tensor  # (tokens, outputs)
    delta: Tensor | None = None  # of the same shape; None if there is no LoRA, or `y` includes it already


@dataclass(frozen=True)
class BatchMetadata:
    """Where the tokens of one step belong, as NumPy arrays on the host. A back end makes its work lists from them.

    An entry is the new tokens of one sequence: a chunk of its prompt, or the one token that it decodes. The runner has
    checked every index, so kernels need not, and has put the entries of each adapter next to each other.
    """

    # For each entry:
    rows: Ints  # its row of the block table
    start_positions: Ints  # the position of its first token in its sequence
    query_lens: Ints  # how many tokens it has
    query_start_loc: Ints  # the index of its first token in the step
    # For each token:
    lora_slots: Ints  # its adapter's slot in the LoRA pool
    positions: Ints  # its row of the RoPE tables: its position in its sequence, plus LongRoPE's offset if any
    # (KV cache groups, tokens): where the cache takes its key and value, as block * BLOCK_TOKENS + offset in the block
    slot_mapping: Ints

    @property
    def state_slots(self) -> Ints:
        """For each entry, its slot in `Workspace.states`. Each row has its own, after the one that takes padding.

        A recurrent layer updates it in place. An entry that starts at position 0 must take it as zeros.
        """
        return self.rows + 1

    @property
    def state_entries(self) -> Ints:
        """The work list of recurrent layers. For each entry: (first token, tokens, state slot, start position)."""
        return np.array([self.query_start_loc, self.query_lens, self.state_slots, self.start_positions]).T


class Kernels(Protocol):
    """The operations of one forward pass, bound to its batch, so that a model never sees rows, blocks or adapters.

    Activations are (tokens, width). In a graph, the last tokens may be padding.
    """

    def positions(self) -> Tensor:
        """(tokens,): each token's position in its sequence."""

    def token_ids(self) -> Tensor:
        """(tokens,) in int32. Only a model with per-layer inputs has them."""

    def linear(self, x: Tensor, linear: Linear) -> LinearOutput:
        """x @ weight.T + bias, plus the LoRA term x @ A.T @ B.T of each token's own adapter."""

    def gated_linear(self, x: Tensor, gate_up: Linear) -> Tensor:
        """The first half of a gated MLP: `linear`, and then activation(gate) * up, as (tokens, intermediate_size)."""

    def experts(
        self, x: Tensor, logits: LinearOutput, experts: Experts, shared: LinearOutput | None, gate: LinearOutput | None
    ) -> Tensor:
        """Routes each token by its `logits`, and sums its experts' weighted outputs, each with the token's own LoRA.

        `shared` is a shared expert's output, which is added, times the sigmoid of the (tokens, 1) `gate` if given.
        """

    def attend(self, qkv: LinearOutput, attention: Attention) -> Tensor:
        """Applies RoPE, stores the keys and values in the cache, and runs paged attention over each token's past.

        `qkv` has each token's query heads, then its key heads, then its value heads. Any QK-norm comes before RoPE.
        The result is (tokens, num_heads * head_dim).
        """

    def attend_latent(
        self, queries: LinearOutput, latents: Tensor, rope_keys: LinearOutput, attention: LatentAttention
    ) -> Tensor:
        """As `attend`, but the cache takes only the latents and the RoPE keys. The result is each head's value.

        It applies all that each token's adapter changes in kv_b_proj, an affine included.
        """

    def drop_gates(self, projected: LinearOutput, shape: AttentionShape) -> Tensor:
        """From the projection of gated attention, which has a gate after each query head, to what `attend` takes."""

    def apply_gates(self, projected: LinearOutput, attended: Tensor, shape: AttentionShape) -> Tensor:
        """Multiplies the result of `attend` by the sigmoid of those gates, in place."""

    def recur(self, qkv: LinearOutput, gates: LinearOutput, recurrence: Recurrence) -> Tensor:
        """Takes each entry's tokens through its sequence's state, which it updates. The result is (tokens, value_size).

        `qkv` is (tokens, channels). `gates` has z, then each value head's a, and with the delta rule each one's b.
        """

    def squared_relu(self, up: LinearOutput) -> Tensor:
        """max(up, 0) squared. It overwrites `up`."""

    def add_norm(self, residual: Tensor, branch: LinearOutput | None, norm: Norm) -> Tensor:
        """Adds the branch, which is the output of attention or of the MLP, to the residual in place.

        Returns RMSNorm(residual) * weight as a new tensor.
        """

    def add(self, residual: Tensor, branch: LinearOutput) -> None:
        """`add_norm` without the norm."""

    def gate_per_layer_input(self, gate: LinearOutput, projected: Tensor, table: Tensor, token_ids: Tensor) -> Tensor:
        """activation(gate) * (projected + table[token_ids]) / sqrt(2), as (tokens, per_layer_input_size)."""


class OutputSelection(NamedTuple):
    """The tokens whose hidden states are wanted. After its last attention, a model may go on with these alone."""

    tokens: Tensor  # (selected tokens,): their indices in the step
    kernels: Kernels  # bound to a batch of only these tokens


class ForwardModel(Protocol):
    """What a back end needs of a model."""

    # Whether `forward` runs PyTorch's operators between the kernels, as collectives and a Transformers class do.
    uses_torch_ops: bool

    def forward(self, residual: Tensor, kernels: Kernels, selection: OutputSelection | None = None) -> Tensor:
        """From embeddings, which it may overwrite, to hidden states. Both are (tokens, hidden_size).

        With a selection, only the selected tokens' hidden states are returned.
        """


class Backend(Protocol):
    """Runs a model's forward pass for each step, as a replay of a graph where it can."""

    def set_blocks(self, changes: Ints) -> None:
        """Writes to the block tables, which the back end keeps from step to step and which list each row's KV blocks.

        Each of `changes` is a row, an index in the row, and then a block for the table of each KV cache group.
        """

    def run(self, x: Tensor, batch: BatchMetadata, output_indices: Ints, eager: bool) -> Tensor:
        """Runs the forward pass on the embeddings `x`, which are (tokens, hidden_size) and may be overwritten.

        Returns the hidden states of the tokens at `output_indices`, which must be in rising order. The result is valid
        until the next call. `eager` rules out a graph.
        """

    def capture(self) -> int:
        """Called once, before the first step. Captures the graphs that are made ahead, and returns their number."""


class EmbedAndHeadKernels(Protocol):
    """Applies adapters' changes to the embedding and the head. `lora_slots` has each token's adapter."""

    def adapt_embeddings(self, x: Tensor, tokens: Tensor, lora_slots: Ints) -> None:
        """In place, turns the base model's embeddings of the token ids `tokens` into the adapters'.

        `x` is (tokens, hidden_size).
        """

    def adapt_logits(self, logits: Tensor, hidden: Tensor, lora_slots: Ints) -> None:
        """In place, turns the base model's logits for `hidden` into the adapters', each within its own vocabulary.

        `hidden` is (tokens, hidden_size), and `logits` is wide enough for the largest of those vocabularies.
        """


def normalize(output: LinearOutput, norm: Norm, kernels: Kernels) -> Tensor:
    """The RMSNorm of a linear layer's output, which it overwrites."""
    delta = None if output.delta is None else LinearOutput(output.delta)
    return kernels.add_norm(output.y, delta, norm)


def expand_to_qkv(qk: Tensor, shape: AttentionShape, value: float) -> Tensor:
    """Repeats a QK-norm's (2, head_dim) tensor to line up with a token's fused q, k and v, as (qkv_size,).

    Each query head gets `qk[0]`, each key head gets `qk[1]`, and the value heads are filled with `value`.
    """
    values = qk.new_full((shape.num_kv_heads * shape.head_dim,), value)
    return torch.cat([qk[0].repeat(shape.num_heads), qk[1].repeat(shape.num_kv_heads), values])
