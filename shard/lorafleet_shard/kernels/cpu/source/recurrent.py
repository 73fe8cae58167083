"""The kernels of a recurrent block: its convolution, the scan over its tokens, and its gated norm. See `Recurrence`.

`entries` is (entries, ENTRY_WORDS), as `BatchMetadata.state_entries` gives it. No two entries have the same state.

A head's state is stored strip by strip, where a strip is STRIP of its columns: (strips, key_dim, columns of the strip).
Columns do not depend on each other, so a strip stays in the core's cache while all tokens of an entry pass through it.
"""

import math

import numpy as np

from lorafleet_shard.kernels.cpu.source.jit import ceil_div, inline, split_evenly
from lorafleet_shard.kernels.cpu.source.pointers import Floats, Ints, Stored, is_given
from lorafleet_shard.kernels.cpu.source.pointwise import inverse_rms
from lorafleet_shard.kernels.cpu.source.tiles import PANEL
from lorafleet_shard.kernels.cpu.source.vectors import LANES, load_masked, splat, store_masked, times_sigmoid

ENTRY_WORDS = 4
STRIP = 4 * LANES  # four registers, so that four sums are under way at once
UNIT_LENGTH_EPS = 1e-6  # is added to the squared length of a query or key


@inline
def convolve(
    job: int, jobs: int, x: Floats, out: Floats, histories: Floats, entries: Ints, jobs_per_entry: int,
    weight: Floats, bias: Floats, channels: int, width: int,
) -> None:  # fmt: skip
    """out = SiLU(the causal convolution of x), and the latest inputs are kept. A job has some channels of one entry.

    x, out     (tokens, channels)
    histories  (state slots, width - 1, channels): the inputs before the entry's, oldest first
    weight     (width, channels)
    bias       (channels,), or null
    """
    entry = entries + job // jobs_per_entry * ENTRY_WORDS
    inputs = x + entry[0] * channels
    outputs = out + entry[0] * channels
    tokens = entry[1]
    kept = width - 1
    history = histories + entry[2] * kept * channels
    first_panel, last_panel = split_evenly(job % jobs_per_entry, jobs_per_entry, ceil_div(channels, PANEL))
    start = first_panel * PANEL
    stop = min(last_panel * PANEL, channels)
    if entry[3] == 0:
        for row in range(kept):
            for column in range(start, stop):
                history[row * channels + column] = 0.0
    for token in range(tokens):
        for column in range(start, stop, PANEL):
            count = stop - column
            total = load_masked(bias + column, PANEL, count) if is_given(bias) else splat(0.0, PANEL)
            for tap in range(width):
                source = _input_row(history, inputs, token + tap, kept, channels)
                taps = load_masked(weight + (tap * channels + column), PANEL, count)
                total = total + taps * load_masked(source + column, PANEL, count)
            store_masked(outputs + (token * channels + column), times_sigmoid(total, total), count)
    for row in range(kept):
        source = _input_row(history, inputs, tokens + row, kept, channels)
        for column in range(start, stop, PANEL):
            count = stop - column
            store_masked(history + (row * channels + column), load_masked(source + column, PANEL, count), count)


@inline
def _input_row(history: Floats, inputs: Floats, row: int, kept: int, channels: int) -> Floats:
    """A row of the history and the entry's inputs, laid end to end."""
    return history + row * channels if row < kept else inputs + (row - kept) * channels


@inline
def scan(
    job: int, jobs: int, qkv: Floats, gates: Floats, gates_size: int, states: Floats, entries: Ints,
    key_heads: int, value_heads: int, key_dim: int, value_dim: int,
    decay_rates: Floats, time_step_bias: Floats, skip: Floats, delta_rule: int,
) -> None:  # fmt: skip
    """Takes an entry's tokens through one head's state, in order. Each token's output replaces its value.

    qkv                                (tokens, channels): from `convolve`
    gates                              (tokens, gates_size)
    states                             (state slots, value_heads, key_dim * value_dim)
    decay_rates, time_step_bias, skip  (value_heads,); `skip` is null with the delta rule
    """
    entry = entries + job // value_heads * ENTRY_WORDS
    head = job % value_heads
    key_size = key_heads * key_dim
    value_size = value_heads * value_dim
    channels = 2 * key_size + value_size
    state = states + (entry[2] * value_heads + head) * key_dim * value_dim
    if entry[3] == 0:
        for i in range(key_dim * value_dim):
            state[i] = 0.0
    for column in range(0, value_dim, STRIP):
        count = min(STRIP, value_dim - column)
        strip = state + column * key_dim
        for token in range(entry[0], entry[0] + entry[1]):
            query = qkv + (token * channels + head // (value_heads // key_heads) * key_dim)
            key = query + key_size
            output = qkv + (token * channels + 2 * key_size + head * value_dim + column)
            value = load_masked(output, STRIP, count)
            head_gates = gates + (token * gates_size + value_size + head)
            time_step = _softplus(head_gates[0] + time_step_bias[head])
            decay = np.float32(math.exp(-decay_rates[head] * time_step))

            if delta_rule:
                key_scale = _inverse_length(key, key_dim)
                recalled = splat(0.0, STRIP)
                for row in range(key_dim):
                    recalled = recalled + load_masked(strip + row * count, STRIP, count) * key[row]
                strength = 1 / (1 + math.exp(-head_gates[value_heads]))
                update = (value - recalled * (decay * key_scale)) * (strength * key_scale)
            else:
                update = value * time_step

            result = splat(0.0, STRIP)
            for row in range(key_dim):
                updated = load_masked(strip + row * count, STRIP, count) * decay + update * key[row]
                store_masked(strip + row * count, updated, count)
                result = result + updated * query[row]
            if delta_rule:
                result = result * (_inverse_length(query, key_dim) / math.sqrt(key_dim))
            else:
                result = result + value * skip[head]
            store_masked(output, result, count)


@inline
def _softplus(x: float) -> float:
    """log(1 + e^x), in a form that cannot overflow."""
    return (x + abs(x)) / 2 + math.log1p(math.exp(-abs(x)))


@inline
def _inverse_length(x: Floats, size: int) -> np.float32:
    squares = np.float32(0)
    for i in range(size):
        squares += x[i] * x[i]
    return np.float32(1 / math.sqrt(squares + UNIT_LENGTH_EPS))


@inline
def gated_norm(
    job: int, jobs: int, qkv: Floats, channels: int, gates: Floats, gates_size: int, out: Floats, tokens: int,
    size: int, group_size: int, weight: Stored, eps: float, norm_first: int,
) -> None:  # fmt: skip
    """out = RMSNorm(y) * SiLU(z) * weight, or without `norm_first`, RMSNorm(y * SiLU(z)) * weight.

    A job has a range of the tokens. Each `group_size` columns are normalised on their own.

    qkv     (tokens, channels): its last `size` columns are y, from `scan`
    gates   (tokens, gates_size): its first `size` columns are z
    out     (tokens, size)
    weight  (size,)
    """
    start, stop = split_evenly(job, jobs, tokens)
    for token in range(start, stop):
        y = qkv + ((token + 1) * channels - size)
        gated = out + token * size
        for column in range(0, size, PANEL):
            z = load_masked(gates + (token * gates_size + column), PANEL, size - column)
            product = times_sigmoid(z, z) * load_masked(y + column, PANEL, size - column)
            store_masked(gated + column, product, size - column)
        for first in range(0, size, group_size):
            factor = inverse_rms((y if norm_first else gated) + first, group_size, eps)
            for i in range(first, first + group_size):
                gated[i] *= factor * weight[i]
