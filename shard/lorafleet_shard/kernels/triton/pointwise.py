"""The kernels between the matrix products. Each adds the LoRA delta, if there is one, as it reads."""

import triton
import triton.language as tl


@triton.jit
def _read(y: tl.tensor, delta: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    value = tl.load(y + at, mask, 0.0).to(tl.float32)
    if delta is not None:
        value += tl.load(delta + at, mask, 0.0)
    return value


@triton.jit
def activation(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """SiLU, or GELU in its tanh form: (1 + tanh(u)) / 2 is sigmoid(2u)."""
    return x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x) if GELU else x)


@triton.jit
def activate(
    gate_up: tl.tensor, delta: tl.tensor, out: tl.tensor, N: tl.constexpr, TILE: tl.constexpr, GELU: tl.constexpr
) -> None:
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = token * 2 * N + n
    gate, up = _read(gate_up, delta, at, n < N), _read(gate_up, delta, at + N, n < N)
    tl.store(out + token * N + n, (activation(gate, GELU) * up).to(out.dtype.element_ty), n < N)


@triton.jit
def add_norm(
    residual: tl.tensor, y: tl.tensor, delta: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float,
    N: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.arange(0, WIDE)
    at, mask = tl.program_id(0).to(tl.int64) * N + n, n < N
    h = tl.load(residual + at, mask, 0.0).to(tl.float32)
    if y is not None:
        h += _read(y, delta, at, mask)
        tl.store(residual + at, h.to(residual.dtype.element_ty), mask)
    h *= tl.rsqrt(tl.sum(h * h) / N + eps) * tl.load(weight + n, mask, 0.0)
    tl.store(out + at, h.to(out.dtype.element_ty), mask)


@triton.jit
def rope_and_store(
    qkv: tl.tensor, delta: tl.tensor, q: tl.tensor, keys: tl.tensor, values: tl.tensor, qk_norm: tl.tensor,
    angles: tl.tensor, positions: tl.tensor, places: tl.tensor, eps: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr, TILE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes TILE heads of one token, counted through the queries, the keys and the values.

    A head's first 2 * PAIRS elements turn, each of the first half with its match in the second. The rest stay.
    """
    HALF: tl.constexpr = D // 2
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    d = tl.arange(0, WIDE // 2)[None, :]
    mask, turns = (d < HALF) & (head < HEADS + 2 * KV_HEADS), head < HEADS + KV_HEADS
    i, j = d, d + HALF
    if PAIRS != HALF:
        i, j = tl.where(d < PAIRS, d, d + PAIRS), tl.where(d < PAIRS, d + PAIRS, d + HALF)
    at = (token * (HEADS + 2 * KV_HEADS) + head) * D
    a, b = _read(qkv, delta, at + i, mask), _read(qkv, delta, at + j, mask)
    x, y = a, b
    if qk_norm is not None:
        gain = tl.rsqrt(tl.sum(a * a + b * b, 1) / D + eps)[:, None]
        weight = qk_norm + tl.where(head < HEADS, 0, D)
        x, y = a * gain * tl.load(weight + i, mask, 0.0), b * gain * tl.load(weight + j, mask, 0.0)
    if angles is not None:
        angle = angles + tl.load(positions + token).to(tl.int64) * (2 * PAIRS) + d
        cos, sin = tl.load(angle, d < PAIRS, 1.0), tl.load(angle + PAIRS, d < PAIRS, 0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
    cached = (tl.load(places + token).to(tl.int64) * KV_HEADS + head - HEADS) * D
    _store(q + (token * HEADS + head) * D, i, j, x, y, mask & (head < HEADS))
    _store(keys + cached, i, j, x, y, mask & (head >= HEADS) & turns)
    _store(values + (cached - KV_HEADS * D), i, j, a, b, mask & (head >= HEADS + KV_HEADS))


@triton.jit
def _store(to: tl.tensor, i: tl.tensor, j: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor) -> None:
    tl.store(to + i, first.to(to.dtype.element_ty), mask)
    tl.store(to + j, second.to(to.dtype.element_ty), mask)


@triton.jit
def _lines(
    pool: tl.tensor, pages: tl.tensor, line: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, PAGE_LINES: tl.constexpr
) -> tl.tensor:
    page = tl.load(pages + line // PAGE_LINES, live, 0).to(tl.int64)
    return tl.load(pool + (page * PAGE_LINES + line % PAGE_LINES) * WIDTH + tl.arange(0, WIDTH)[None, :], live, 0.0)


@triton.jit(do_not_specialize=["site", "slot_pages"])
def adjust(
    y: tl.tensor, delta: tl.tensor, weight: tl.tensor, site: int, slots: tl.tensor, sites: tl.tensor,
    pool: tl.tensor, pages: tl.tensor, slot_pages: int,
    N: tl.constexpr, SITES: tl.constexpr, LINES: tl.constexpr, WIDTH: tl.constexpr, PAGE_LINES: tl.constexpr,
) -> None:  # fmt: skip
    """y = (y + delta) * (weight + gain) + shift, with the gain and shift of the token's adapter at this site."""
    COLUMNS: tl.constexpr = (N + WIDTH - 1) // WIDTH
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * LINES + tl.arange(0, LINES)[:, None]
    n, slot = column * WIDTH + tl.arange(0, WIDTH)[None, :], tl.load(slots + token)
    first, own = tl.load(sites + slot * SITES + site) - 1, pages + slot * slot_pages
    live = (column < COLUMNS) & (first >= 0)
    gain = _lines(pool, own, first + column, live, WIDTH, PAGE_LINES).to(tl.float32)
    gain += 1.0 if weight is None else tl.load(weight + n, n < N, 0.0)
    shift = _lines(pool, own, first + COLUMNS + column, live, WIDTH, PAGE_LINES)
    tl.store(y + token * N + n, (_read(y, delta, token * N + n, n < N) * gain + shift).to(y.dtype.element_ty), n < N)
