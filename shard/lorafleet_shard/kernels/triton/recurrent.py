"""The kernels of a recurrent block: its convolution, the scan over its tokens, and its gated norm. See `Recurrence`.

`entries` is (entries, ENTRY_WORDS), as `BatchMetadata.state_entries` gives it. A graph's padding has entries of zeros,
which have no tokens. No two others have the same state.

As in `pointwise`, a linear layer's output comes with its LoRA `delta`, which may be None.
"""

import triton
import triton.language as tl

from lorafleet_shard.kernels.triton.pointwise import load_with_delta

ENTRY_WORDS = tl.constexpr(4)
UNIT_LENGTH_EPS = tl.constexpr(1e-6)  # is added to the squared length of a query or key


@triton.jit
def _load_input(
    x: tl.tensor, delta: tl.tensor, histories: tl.tensor, entry: tl.tensor, index: tl.tensor, columns: tl.tensor,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """These channels of the entry's token at `index`. Below 0, that is an earlier token, from the history."""
    mask = columns < CHANNELS
    token = tl.load(entry).to(tl.int64) + index
    own = load_with_delta(x, delta, token * CHANNELS + columns, mask & (index >= 0))
    row = (tl.load(entry + 2).to(tl.int64) + 1) * (WIDTH - 1) + index
    has_history = tl.load(entry + 3) > 0
    return own + tl.load(histories + row * CHANNELS + columns, mask & (index < 0) & has_history, 0.0)


@triton.jit
def convolve(
    x: tl.tensor, delta: tl.tensor, out: tl.tensor, histories: tl.tensor, entries: tl.tensor, token_entries: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """out = SiLU(the causal convolution of x).

    Grid: (tokens, tiles of TILE channels).

    x:              (tokens, CHANNELS)
    out:            (tokens, CHANNELS) float32
    histories:      (state slots, WIDTH - 1, CHANNELS), the inputs before the entry's, oldest first
    token_entries:  (tokens,), each token's entry. Padding counts as more tokens of the first
    weight:         (WIDTH, CHANNELS)
    bias:           (CHANNELS,), or None
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < CHANNELS
    entry = entries + tl.load(token_entries + token) * ENTRY_WORDS
    oldest = token - tl.load(entry) - (WIDTH - 1)
    total = tl.zeros((TILE,), tl.float32)
    if bias is not None:
        total += tl.load(bias + columns, mask, 0.0)
    for tap in tl.static_range(WIDTH):
        inputs = _load_input(x, delta, histories, entry, oldest + tap, columns, CHANNELS, WIDTH)
        total += inputs * tl.load(weight + tap * CHANNELS + columns, mask, 0.0)
    tl.store(out + token * CHANNELS + columns, total * tl.sigmoid(total), mask)


@triton.jit
def keep_history(
    x: tl.tensor, delta: tl.tensor, histories: tl.tensor, entries: tl.tensor,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Keeps each entry's latest inputs, once `convolve` has read the earlier ones.

    Grid: (entries, tiles of TILE channels).
    """
    entry = entries + tl.program_id(0) * ENTRY_WORDS
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    oldest = tl.load(entry + 1) - (WIDTH - 1)
    history = histories + tl.load(entry + 2).to(tl.int64) * (WIDTH - 1) * CHANNELS
    for row in tl.static_range(WIDTH - 1):
        inputs = _load_input(x, delta, histories, entry, oldest + row, columns, CHANNELS, WIDTH)
        tl.debug_barrier()  # every thread has read a row before any overwrites it
        tl.store(history + row * CHANNELS + columns, inputs, columns < CHANNELS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + e^x), in a form that cannot overflow. A series keeps the digits that adding 1 would round away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return (x + tl.abs(x)) / 2 + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def scan(
    qkv: tl.tensor, gates: tl.tensor, gates_delta: tl.tensor, states: tl.tensor, entries: tl.tensor,
    decay_rates: tl.tensor, time_step_bias: tl.tensor, skip: tl.tensor,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr, GATES: tl.constexpr, TILE: tl.constexpr, DELTA_RULE: tl.constexpr,
) -> None:  # fmt: skip
    """Takes an entry's tokens in order through some columns of one head's state, which stay in registers meanwhile.

    Each token's output replaces its value.

    Grid: (tiles of TILE columns, VALUE_HEADS, entries).

    qkv:                                (tokens, channels) float32, from `convolve`
    gates:                              (tokens, GATES)
    states:                             (state slots, VALUE_HEADS, KEY_DIM, VALUE_DIM)
    decay_rates, time_step_bias, skip:  (VALUE_HEADS,); `skip` is None with the delta rule
    """
    KEY_SIZE: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUE_SIZE: tl.constexpr = VALUE_HEADS * VALUE_DIM
    entry = entries + tl.program_id(2) * ENTRY_WORDS
    tokens = tl.load(entry + 1)
    if tokens == 0:
        return
    head = tl.program_id(1)
    rows = tl.arange(0, PADDED_KEY_DIM)[:, None]
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    row_mask = rows < KEY_DIM
    column_mask = columns < VALUE_DIM
    state_ptrs = states + (tl.load(entry + 2).to(tl.int64) * VALUE_HEADS + head) * KEY_DIM * VALUE_DIM
    state_ptrs += rows * VALUE_DIM + columns
    state = tl.load(state_ptrs, row_mask & column_mask & (tl.load(entry + 3) > 0), 0.0)
    decay_rate = tl.load(decay_rates + head)
    bias = tl.load(time_step_bias + head)
    first_token = tl.load(entry).to(tl.int64)

    for index in range(tokens):
        token = first_token + index
        channels = qkv + token * (2 * KEY_SIZE + VALUE_SIZE)
        query_ptrs = channels + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + rows
        value_ptrs = channels + 2 * KEY_SIZE + head * VALUE_DIM + columns
        query = tl.load(query_ptrs, row_mask, 0.0)
        key = tl.load(query_ptrs + KEY_SIZE, row_mask, 0.0)
        value = tl.load(value_ptrs, column_mask, 0.0)
        head_gates = token * GATES + VALUE_SIZE + head
        time_step = _softplus(load_with_delta(gates, gates_delta, head_gates, True) + bias)
        state *= tl.exp(-decay_rate * time_step)
        if DELTA_RULE:
            query *= tl.rsqrt((tl.sum(query * query) + UNIT_LENGTH_EPS) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key) + UNIT_LENGTH_EPS)
            strength = 1 / (1 + tl.exp(-load_with_delta(gates, gates_delta, head_gates + VALUE_HEADS, True)))
            state += key * ((value - tl.sum(state * key, 0)[None, :]) * strength)
            result = tl.sum(state * query, 0)[None, :]
        else:
            state += key * (value * time_step)
            result = tl.sum(state * query, 0)[None, :] + value * tl.load(skip + head)
        tl.debug_barrier()  # several threads read each value, and one overwrites it
        tl.store(value_ptrs, result, column_mask)
    tl.store(state_ptrs, state, row_mask & column_mask)


@triton.jit
def gated_norm(
    qkv: tl.tensor, gates: tl.tensor, gates_delta: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float,
    CHANNELS: tl.constexpr, GATES: tl.constexpr, N: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr,
    TILE: tl.constexpr, NORM_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """out = RMSNorm(y) * SiLU(z) * weight, or without NORM_FIRST, RMSNorm(y * SiLU(z)) * weight.

    Grid: (tokens, tiles of TILE groups), where a group is GROUP columns that are normalised on their own.

    qkv:     (tokens, CHANNELS), whose last N columns are y, from `scan`
    gates:   (tokens, GATES), whose first N columns are z
    weight:  (N,)
    out:     (tokens, N)
    """
    token = tl.program_id(0).to(tl.int64)
    in_group = tl.arange(0, PADDED_GROUP)[None, :]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]) * GROUP + in_group
    mask = (in_group < GROUP) & (columns < N)
    y = tl.load(qkv + token * CHANNELS + (CHANNELS - N) + columns, mask, 0.0)
    z = load_with_delta(gates, gates_delta, token * GATES + columns, mask)
    gated = y * z * tl.sigmoid(z)
    measured = y if NORM_FIRST else gated
    gated *= tl.rsqrt(tl.sum(measured * measured, 1) / GROUP + eps)[:, None] * tl.load(weight + columns, mask, 0.0)
    tl.store(out + token * N + columns, gated.to(out.dtype.element_ty), mask)
