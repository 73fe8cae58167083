"""LoRA over the paged pool, whose layout `adapters.layout` describes.

Tokens are ordered by adapter. `spans` holds their number, three unused words, and then
(first token, token count, slot) for each span of at most ROWS tokens. The last grid axis is a
number of lanes that take the spans in turn, so one captured grid serves any mix of adapters.
"""

import triton
import triton.language as tl

from lorafleet_shard.kernels.triton.pointwise import activation

RANK = tl.constexpr(16)


@triton.jit
def _span(spans: tl.tensor, i: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    at, rows = spans + 4 + 3 * i, tl.arange(0, ROWS)[:, None]
    return (tl.load(at) + rows).to(tl.int64), rows < tl.load(at + 1), tl.load(at + 2)


@triton.jit
def _tile(
    pool: tl.tensor, pages: tl.tensor, index: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    page = tl.load(pages + index // PAGE_TILES).to(tl.int64)
    start = tl.multiple_of((page * PAGE_TILES + index % PAGE_TILES) * (HEIGHT * WIDTH), 16)
    return tl.load(pool + start + tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _within(live: tl.tensor, n: tl.tensor, size: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    """The mask for a tile of activations. Where tiles fit the width exactly, it costs nothing extra."""
    if not EVEN:
        live = live & (n < size)
    return live


@triton.jit
def _add_delta(
    acc: tl.tensor, low: tl.tensor, pool: tl.tensor, pages: tl.tensor, entry: tl.tensor, token: tl.tensor,
    live: tl.tensor, part: tl.tensor, column: tl.tensor, columns: tl.tensor,
    SPLIT: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr, MAX_RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    first = tl.load(entry + 1)
    for block in range(tl.load(entry + 2)):
        b = _tile(pool, pages, first + block * columns + column, WIDTH, RANK, PAGE_TILES)
        at = low + (token * 3 + part) * SPLIT * MAX_RANK + block * RANK + tl.arange(0, RANK)[None, :]
        total = tl.load(at, live, 0.0)
        for split in tl.static_range(1, SPLIT):
            total += tl.load(at + split * MAX_RANK, live, 0.0)
        acc = tl.dot(total.to(b.dtype), tl.trans(b), acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["module", "slot_pages"])
def shrink(
    x: tl.tensor, low: tl.tensor, module: int, spans: tl.tensor,
    pool: tl.tensor, pages: tl.tensor, modules: tl.tensor, slot_pages: int,
    K: tl.constexpr, ROWS: tl.constexpr, SPLIT: tl.constexpr,
    MODULES: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """low[token, part, split] = x[token] @ A. Splits are summed later, so there are no atomics."""
    part, split = tl.program_id(0), tl.program_id(1)
    COLUMNS: tl.constexpr = (K + WIDTH - 1) // WIDTH
    PER: tl.constexpr = (COLUMNS + SPLIT - 1) // SPLIT
    EVEN: tl.constexpr = K == PER * SPLIT * WIDTH
    for i in range(tl.program_id(2), tl.load(spans), tl.num_programs(2)):
        token, live, slot = _span(spans, i, ROWS)
        entry = modules + (slot * MODULES + module + part) * 3
        first = tl.load(entry)
        for block in range(tl.load(entry + 2)):
            acc = tl.zeros((ROWS, RANK), tl.float32)
            for j in range(PER):
                column = split * PER + j
                k = column * WIDTH + tl.arange(0, WIDTH)[None, :]
                inputs = tl.load(x + token * K + k, _within(live, k, K, EVEN), 0.0)
                if not EVEN:  # past the last column the inputs are zero, so any tile of this adapter will do
                    column = tl.minimum(column, COLUMNS - 1)
                a = _tile(pool, pages + slot * slot_pages, first + block * COLUMNS + column, RANK, WIDTH, PAGE_TILES)
                acc = tl.dot(inputs, tl.trans(a), acc, input_precision="ieee")
            row = ((token * 3 + part) * SPLIT + split) * MAX_RANK
            tl.store(low + row + block * RANK + tl.arange(0, RANK)[None, :], acc, live)


@triton.jit(do_not_specialize=["module", "slot_pages"])
def expand(
    y: tl.tensor, low: tl.tensor, module: int, spans: tl.tensor,
    pool: tl.tensor, pages: tl.tensor, modules: tl.tensor, slot_pages: int,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, SPLIT: tl.constexpr,
    MODULES: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """y += low @ B, or y = low @ B, for up to three projections that share one product."""
    C0: tl.constexpr = (N0 + WIDTH - 1) // WIDTH
    C1: tl.constexpr = (N1 + WIDTH - 1) // WIDTH
    EVEN: tl.constexpr = N0 % WIDTH + N1 % WIDTH + N2 % WIDTH == 0
    index = tl.program_id(0)
    part = (index >= C0).to(tl.int32) + (index >= C0 + C1).to(tl.int32)
    column = index - tl.where(part == 0, 0, tl.where(part == 1, C0, C0 + C1))
    size = tl.where(part == 0, N0, tl.where(part == 1, N1, N2))
    n = column * WIDTH + tl.arange(0, WIDTH)[None, :]
    own = y + tl.where(part == 0, 0, tl.where(part == 1, N0, N0 + N1)) + n
    for i in range(tl.program_id(1), tl.load(spans), tl.num_programs(1)):
        token, live, slot = _span(spans, i, ROWS)
        entry = modules + (slot * MODULES + module + part) * 3
        at, mask = own + token * (N0 + N1 + N2), _within(live, n, size, EVEN)
        acc = tl.load(at, mask, 0.0).to(tl.float32) if ADD else tl.zeros((ROWS, WIDTH), tl.float32)
        acc = _add_delta(
            acc, low, pool, pages + slot * slot_pages, entry, token, live, part, column, (size + WIDTH - 1) // WIDTH,
            SPLIT, WIDTH, PAGE_TILES, MAX_RANK,
        )  # fmt: skip
        tl.store(at, acc.to(y.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["module", "slot_pages"])
def expand_activate(
    gate_up: tl.tensor, out: tl.tensor, low: tl.tensor, module: int, spans: tl.tensor,
    pool: tl.tensor, pages: tl.tensor, modules: tl.tensor, slot_pages: int,
    N: tl.constexpr, GELU: tl.constexpr, ROWS: tl.constexpr, SPLIT: tl.constexpr,
    MODULES: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """The activation with the gate and up deltas folded in: the widest tensor is read only once."""
    COLUMNS: tl.constexpr = (N + WIDTH - 1) // WIDTH
    column = tl.program_id(0)
    n = column * WIDTH + tl.arange(0, WIDTH)[None, :]
    for i in range(tl.program_id(1), tl.load(spans), tl.num_programs(1)):
        token, live, slot = _span(spans, i, ROWS)
        entry, own = modules + (slot * MODULES + module) * 3, pages + slot * slot_pages
        at, mask = gate_up + token * 2 * N + n, _within(live, n, N, N % WIDTH == 0)
        gate, up = tl.load(at, mask, 0.0).to(tl.float32), tl.load(at + N, mask, 0.0)
        gate = _add_delta(
            gate, low, pool, own, entry, token, live, 0, column, COLUMNS, SPLIT, WIDTH, PAGE_TILES, MAX_RANK
        )
        gate = activation(gate, GELU).to(up.dtype)
        up = _add_delta(
            up.to(tl.float32), low, pool, own, entry + 3, token, live, 1, column, COLUMNS,
            SPLIT, WIDTH, PAGE_TILES, MAX_RANK,
        )  # fmt: skip
        tl.store(out + token * N + n, (gate * up).to(out.dtype.element_ty), mask)
