"""The fused kernels between the matrix products: gated activation, RMSNorm, RoPE, and an adapter's gain and shift.

Each takes a linear layer's output together with `delta`, the LoRA term, and adds the two as it reads, which saves a
pass over memory. `delta` has the shape of that output, or is None if there is nothing left to add.
"""

import triton
import triton.language as tl


@triton.jit
def load_with_delta(y: tl.tensor, delta: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """y + delta at these offsets, in float32."""
    value = tl.load(y + offsets, mask, 0.0).to(tl.float32)
    if delta is not None:
        value += tl.load(delta + offsets, mask, 0.0)
    return value


@triton.jit
def activation(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """SiLU, or GELU in its tanh approximation.

    That is x * (1 + tanh(u)) / 2 with u = sqrt(2 / pi) * (x + 0.044715 * x**3), which equals x * sigmoid(2u).
    """
    return x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x) if GELU else x)


@triton.jit
def activate(
    gate_up: tl.tensor, delta: tl.tensor, out: tl.tensor, N: tl.constexpr, TILE: tl.constexpr, GELU: tl.constexpr
) -> None:
    """The MLP's gated activation, SwiGLU or GeGLU: out = activation(gate) * up.

    Grid: (tokens, tiles of TILE columns).

    gate_up:  (tokens, 2 * N), the gate's columns first
    out:      (tokens, N)
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate_offsets = token * 2 * N + columns
    mask = columns < N
    gate = load_with_delta(gate_up, delta, gate_offsets, mask)
    up = load_with_delta(gate_up, delta, gate_offsets + N, mask)
    tl.store(out + token * N + columns, (activation(gate, GELU) * up).to(out.dtype.element_ty), mask)


@triton.jit
def gate_per_layer_input(
    gate: tl.tensor, delta: tl.tensor, projected: tl.tensor, table: tl.tensor, token_ids: tl.tensor, out: tl.tensor,
    N: tl.constexpr, PADDED_N: tl.constexpr, GELU: tl.constexpr,
) -> None:  # fmt: skip
    """Gemma 4's per-layer input: out = activation(gate) * (projected + table[token_ids]) / sqrt(2).

    Grid: (tokens,).

    gate, projected, out:  (tokens, N)
    table:                 (vocabulary, N)
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_N)
    offsets = token * N + columns
    mask = columns < N
    embedding = tl.load(table + tl.load(token_ids + token).to(tl.int64) * N + columns, mask, 0.0).to(tl.float32)
    inputs = (embedding + tl.load(projected + offsets, mask, 0.0)) * 0.7071067811865476
    gated = activation(load_with_delta(gate, delta, offsets, mask), GELU) * inputs
    tl.store(out + offsets, gated.to(out.dtype.element_ty), mask)


@triton.jit
def add_norm(
    residual: tl.tensor, y: tl.tensor, delta: tl.tensor, scale: tl.tensor, weight: tl.tensor, out: tl.tensor,
    eps: float, N: tl.constexpr, PADDED_N: tl.constexpr,
) -> None:  # fmt: skip
    """Fused residual add and RMSNorm: residual += y in place, then out = RMSNorm(residual) * weight.

    Grid: (tokens,).

    residual, out:  (tokens, N)
    y:              (tokens, N), or None for a plain RMSNorm
    scale:          (1,), a factor on the new residual, or None
    weight:         (N,), or None for no norm and no `out`
    PADDED_N:       the power of two that holds N
    """
    columns = tl.arange(0, PADDED_N)
    offsets = tl.program_id(0).to(tl.int64) * N + columns
    mask = columns < N
    hidden = tl.load(residual + offsets, mask, 0.0).to(tl.float32)
    if y is not None:
        hidden += load_with_delta(y, delta, offsets, mask)
    if scale is not None:
        hidden *= tl.load(scale)
    if y is not None or scale is not None:
        tl.store(residual + offsets, hidden.to(residual.dtype.element_ty), mask)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(hidden * hidden) / N + eps)
        hidden *= inverse_rms * tl.load(weight + columns, mask, 0.0)
        tl.store(out + offsets, hidden.to(out.dtype.element_ty), mask)


@triton.jit
def _store_pairs(
    heads: tl.tensor, dims1: tl.tensor, dims2: tl.tensor, x1: tl.tensor, x2: tl.tensor, mask: tl.tensor
) -> None:
    """Stores both elements of each pair. `heads` is (TILE, 1), and points to the start of each head."""
    tl.store(heads + dims1, x1.to(heads.dtype.element_ty), mask)
    tl.store(heads + dims2, x2.to(heads.dtype.element_ty), mask)


@triton.jit
def rope_and_store(
    qkv: tl.tensor, delta: tl.tensor, q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, qk_norm: tl.tensor,
    cos_sin_cache: tl.tensor, query_scales: tl.tensor, positions: tl.tensor, slot_mapping: tl.tensor, eps: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr, ROTARY_PAIRS: tl.constexpr, VALUE_NORM: tl.constexpr,
) -> None:  # fmt: skip
    """Fused QK-norm, RoPE and KV cache write: queries go to `q`, and keys and values to the paged cache.

    RoPE is in the GPT-NeoX style: element i of a head rotates with element i + ROTARY_PAIRS. With a partial rotary
    factor, the elements from 2 * ROTARY_PAIRS on stay as they are.

    Grid: (tokens, tiles of TILE heads), where heads are counted through the queries, the keys and the values.

    qkv:               (tokens, HEADS + 2 * KV_HEADS, HEAD_DIM)
    q:                 (tokens, HEADS, HEAD_DIM)
    k_cache, v_cache:  (KV slots, KV_HEADS, HEAD_DIM)
    qk_norm:           (2, HEAD_DIM), the RMSNorm weights of the queries and of the keys, or None
    cos_sin_cache:     (context, 2 * ROTARY_PAIRS), each position's cosines and then its sines, or None for no RoPE
    query_scales:      (context,), a factor on the queries at each position, or None
    positions:         (tokens,)
    slot_mapping:      (tokens,), each token's slot in the KV cache
    KV_HEADS:          0 in a layer that reads another's KV cache, and so stores nothing
    VALUE_NORM:        whether the values get an RMSNorm, with no weight
    """
    HALF: tl.constexpr = HEAD_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    pair = tl.arange(0, PADDED_HEAD_DIM // 2)[None, :]
    mask = (pair < HALF) & (head < HEADS + 2 * KV_HEADS)
    is_query_or_key = head < HEADS + KV_HEADS

    # A head is held as pairs of elements. Those that do not rotate are paired too, and get a cosine of 1.
    dims1 = pair
    dims2 = pair + HALF
    if ROTARY_PAIRS != HALF:
        dims1 = tl.where(pair < ROTARY_PAIRS, pair, pair + ROTARY_PAIRS)
        dims2 = tl.where(pair < ROTARY_PAIRS, pair + ROTARY_PAIRS, pair + HALF)
    head_offsets = (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    raw1 = load_with_delta(qkv, delta, head_offsets + dims1, mask)
    raw2 = load_with_delta(qkv, delta, head_offsets + dims2, mask)

    x1 = raw1
    x2 = raw2
    if qk_norm is not None or VALUE_NORM:
        inverse_rms = tl.rsqrt(tl.sum(raw1 * raw1 + raw2 * raw2, 1) / HEAD_DIM + eps)[:, None]
    if qk_norm is not None:
        weight = qk_norm + tl.where(head < HEADS, 0, HEAD_DIM)
        x1 = raw1 * inverse_rms * tl.load(weight + dims1, mask, 0.0)
        x2 = raw2 * inverse_rms * tl.load(weight + dims2, mask, 0.0)
    if cos_sin_cache is not None:
        cos_ptrs = cos_sin_cache + tl.load(positions + token).to(tl.int64) * (2 * ROTARY_PAIRS) + pair
        cos = tl.load(cos_ptrs, pair < ROTARY_PAIRS, 1.0)
        sin = tl.load(cos_ptrs + ROTARY_PAIRS, pair < ROTARY_PAIRS, 0.0)
        rotated1 = x1 * cos - x2 * sin
        rotated2 = x2 * cos + x1 * sin
        x1 = rotated1
        x2 = rotated2
    if query_scales is not None:
        factor = tl.where(head < HEADS, tl.load(query_scales + tl.load(positions + token)), 1.0)
        x1 *= factor
        x2 *= factor

    if VALUE_NORM:
        raw1 *= inverse_rms
        raw2 *= inverse_rms

    # Each head passes the mask of just one store. Values are not rotated.
    k_offsets = (tl.load(slot_mapping + token).to(tl.int64) * KV_HEADS + head - HEADS) * HEAD_DIM
    _store_pairs(q + (token * HEADS + head) * HEAD_DIM, dims1, dims2, x1, x2, mask & (head < HEADS))
    _store_pairs(k_cache + k_offsets, dims1, dims2, x1, x2, mask & (head >= HEADS) & is_query_or_key)
    v_offsets = k_offsets - KV_HEADS * HEAD_DIM
    _store_pairs(v_cache + v_offsets, dims1, dims2, raw1, raw2, mask & (head >= HEADS + KV_HEADS))


@triton.jit
def _load_lines(
    pool: tl.tensor, pages: tl.tensor, lines: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, PAGE_LINES: tl.constexpr
) -> tl.tensor:
    """(lines, WIDTH): the lines of an adapter with these (lines, 1) numbers. `pages` is its row of the page table."""
    page = tl.load(pages + lines // PAGE_LINES, mask, 0).to(tl.int64)
    return tl.load(pool + (page * PAGE_LINES + lines % PAGE_LINES) * WIDTH + tl.arange(0, WIDTH)[None, :], mask, 0.0)


@triton.jit(do_not_specialize=["affine_id", "page_table_stride"])
def adjust(
    y: tl.tensor, delta: tl.tensor, weight: tl.tensor, affine_id: int, lora_slots: tl.tensor,
    affine_table: tl.tensor, pool: tl.tensor, page_table: tl.tensor, page_table_stride: int,
    N: tl.constexpr, AFFINES: tl.constexpr, LINES: tl.constexpr, WIDTH: tl.constexpr, PAGE_LINES: tl.constexpr,
) -> None:  # fmt: skip
    """Applies each token's own adapter's gain and shift in place: y = (y + delta) * (weight + gain) + shift.

    This serves DoRA's magnitudes, trained biases and trained norms. Each linear layer or norm whose output an adapter
    may change in this way has an affine id. The gain lies in the pool in lines of WIDTH elements, then the shift.

    Grid: (tokens, tiles of LINES * WIDTH columns).

    y:             (tokens, N)
    weight:        (N,), the base model's weight for a norm, or None for ones
    lora_slots:    (tokens,), each token's adapter
    affine_table:  (LoRA slots, AFFINES), the gain's first line plus 1, or 0 where the adapter has no such affine
    pool:          (pages, PAGE_LINES, WIDTH)
    page_table:    (LoRA slots, page_table_stride), each adapter's pages
    """
    VECTOR_LINES: tl.constexpr = (N + WIDTH - 1) // WIDTH
    token = tl.program_id(0).to(tl.int64)
    lines = tl.program_id(1) * LINES + tl.arange(0, LINES)[:, None]
    columns = lines * WIDTH + tl.arange(0, WIDTH)[None, :]
    lora_slot = tl.load(lora_slots + token)
    first_line = tl.load(affine_table + lora_slot * AFFINES + affine_id) - 1
    pages = page_table + lora_slot * page_table_stride
    line_mask = (lines < VECTOR_LINES) & (first_line >= 0)
    gain = _load_lines(pool, pages, first_line + lines, line_mask, WIDTH, PAGE_LINES).to(tl.float32)
    gain += 1.0 if weight is None else tl.load(weight + columns, columns < N, 0.0)
    shift = _load_lines(pool, pages, first_line + VECTOR_LINES + lines, line_mask, WIDTH, PAGE_LINES)
    y_ptrs = y + token * N + columns
    adjusted = load_with_delta(y, delta, token * N + columns, columns < N) * gain + shift
    tl.store(y_ptrs, adjusted.to(y.dtype.element_ty), columns < N)


@triton.jit
def squared_relu(y: tl.tensor, delta: tl.tensor, N: tl.constexpr, TILE: tl.constexpr) -> None:
    """In place, max(y, 0) squared. `y` is (tokens, N).

    Grid: (tokens, tiles of TILE columns).
    """
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    offsets = tl.program_id(0).to(tl.int64) * N + columns
    x = load_with_delta(y, delta, offsets, columns < N)
    tl.store(y + offsets, tl.where(x < 0, 0.0, x * x).to(y.dtype.element_ty), columns < N)
