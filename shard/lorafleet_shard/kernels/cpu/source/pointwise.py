"""The kernels between the matrix products: RMSNorm, activations and gates. A job has a range of the tokens."""

import math

import numpy as np

from lorafleet_shard.kernels.cpu.source.jit import inline, split_evenly
from lorafleet_shard.kernels.cpu.source.pointers import Floats, Ints, Stored, is_given
from lorafleet_shard.kernels.cpu.source.tiles import PANEL
from lorafleet_shard.kernels.cpu.source.vectors import Vector, load_masked, store_masked, times_sigmoid

# GELU in its tanh form is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
HALF_ROOT = math.sqrt(0.5)


@inline
def inverse_rms(x: Floats, size: int, eps: float) -> np.float32:
    """1 / sqrt(mean(x * x) + eps), the factor by which RMSNorm scales a vector."""
    squares = np.float32(0)
    for i in range(size):
        squares += x[i] * x[i]
    return np.float32(1 / math.sqrt(squares / size + eps))


@inline
def add_norm(
    job: int, jobs: int, residual: Floats, branch: Floats, out: Floats, tokens: int, size: int,
    scale: Floats, weight: Stored, eps: float,
) -> None:  # fmt: skip
    """The residual connection fused with RMSNorm: residual += branch, then out = RMSNorm(residual) * weight.

    residual, out  (tokens, size)
    branch         (tokens, size): the output of attention or of the MLP, or null to add nothing
    scale          (1,): a factor on the new residual, or null
    weight         (size,), or null for no norm and no `out`
    """
    start, stop = split_evenly(job, jobs, tokens)
    for token in range(start, stop):
        row = residual + token * size
        if is_given(branch):
            for i in range(size):
                row[i] += branch[token * size + i]
        if is_given(scale):
            multiplier = scale[0]
            for i in range(size):
                row[i] *= multiplier
        if is_given(weight):
            factor = inverse_rms(row, size, eps)
            for i in range(size):
                out[token * size + i] = row[i] * factor * weight[i]


@inline
def _activation(gate: Vector, gelu: int) -> Vector:
    """GELU if `gelu` is set, and otherwise SiLU. Both are gate * sigmoid(logit)."""
    logit = gate * (gate * gate * GELU_CUBIC + GELU_LINEAR) if gelu else gate
    return times_sigmoid(gate, logit)


@inline
def activate(job: int, jobs: int, gate_up: Floats, out: Floats, tokens: int, size: int, gelu: int) -> None:
    """SwiGLU or GeGLU: out = activation(gate) * up.

    gate_up  (tokens, 2 * size): each token's gate, then its up
    out      (tokens, size)
    """
    start, stop = split_evenly(job, jobs, tokens)
    for token in range(start, stop):
        row = gate_up + token * 2 * size
        for column in range(0, size, PANEL):
            gate = load_masked(row + column, PANEL, size - column)
            up = load_masked(row + (size + column), PANEL, size - column)
            store_masked(out + (token * size + column), _activation(gate, gelu) * up, size - column)


@inline
def gate_per_layer_input(
    job: int, jobs: int, gate: Floats, projected: Floats, table: Stored, token_ids: Ints, out: Floats, tokens: int,
    size: int, gelu: int,
) -> None:  # fmt: skip
    """Gemma 4's per-layer input: out = activation(gate) * (projected + table[token_ids]) / sqrt(2).

    gate, projected, out  (tokens, size)
    table                 (vocabulary, size)
    """
    start, stop = split_evenly(job, jobs, tokens)
    for token in range(start, stop):
        embedding = table + token_ids[token] * size
        row = out + token * size
        for i in range(size):
            row[i] = (projected[token * size + i] + embedding[i]) * HALF_ROOT
        for column in range(0, size, PANEL):
            gates = load_masked(gate + (token * size + column), PANEL, size - column)
            inputs = load_masked(row + column, PANEL, size - column)
            store_masked(row + column, _activation(gates, gelu) * inputs, size - column)


@inline
def squared_relu(job: int, jobs: int, x: Floats, tokens: int, size: int) -> None:
    """In place, max(x, 0) squared. `x` is (tokens, size)."""
    start, stop = split_evenly(job, jobs, tokens)
    for i in range(start * size, stop * size):
        x[i] = np.float32(0) if x[i] < 0 else x[i] * x[i]


@inline
def drop_gates(
    job: int, jobs: int, projected: Floats, qkv: Floats, tokens: int, heads: int, kv_heads: int, head_dim: int
) -> None:
    """Copies the queries, keys and values of gated attention, and leaves out the gate that follows each query head.

    projected  (tokens, 2 * heads + 2 * kv_heads, head_dim)
    qkv        (tokens, heads + 2 * kv_heads, head_dim)
    """
    kept_heads = heads + 2 * kv_heads
    start, stop = split_evenly(job, jobs, tokens)
    for token in range(start, stop):
        for head in range(kept_heads):
            source = projected + (token * (kept_heads + heads) + head + min(head, heads)) * head_dim
            target = qkv + (token * kept_heads + head) * head_dim
            for i in range(head_dim):
                target[i] = source[i]


@inline
def apply_gates(
    job: int, jobs: int, projected: Floats, attended: Floats, tokens: int, heads: int, kv_heads: int, head_dim: int
) -> None:
    """In place, multiplies each head of attention's output by the sigmoid of its gate.

    projected  as in `drop_gates`
    attended   (tokens, heads, head_dim)
    """
    start, stop = split_evenly(job, jobs, tokens)
    for token in range(start, stop):
        for head in range(heads):
            gate = projected + (token * 2 * (heads + kv_heads) + 2 * head + 1) * head_dim
            output = attended + (token * heads + head) * head_dim
            for column in range(0, head_dim, PANEL):
                count = head_dim - column
                values = load_masked(output + column, PANEL, count)
                store_masked(output + column, times_sigmoid(values, load_masked(gate + column, PANEL, count)), count)
