"""LoRA over the paged pool, whose layout `adapters.layout` describes.

Tokens are ordered by adapter. `spans` holds their number, three unused words, and then
(first token, token count, slot) for each span of at most ROWS tokens. The last grid axis is a
number of lanes that take the spans in turn, so one captured grid serves any mix of adapters.

`low` is (tokens, 3, splits, MAX_RANK): x @ A for each projection, as a partial sum for each split of the inputs.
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


@triton.jit
def _shrink_ranks(
    inputs: tl.tensor, out: tl.tensor, live: tl.tensor, pool: tl.tensor, pages: tl.tensor, first: tl.tensor,
    blocks: tl.tensor, K: tl.constexpr, RANKS: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """One pass over this split's inputs for every RANKS ranks. `inputs` and `out` point to each token's row."""
    COLUMNS: tl.constexpr = (K + WIDTH - 1) // WIDTH
    # With more ranks, a turn takes half a tile's width, and so needs no more registers or shared memory.
    STEP: tl.constexpr = WIDTH if RANKS == RANK else WIDTH // 2
    TURNS: tl.constexpr = COLUMNS * WIDTH // STEP
    split, splits = tl.program_id(1), tl.num_programs(1)
    for block in range(0, blocks, RANKS // RANK):
        rank = block * RANK + tl.arange(0, RANKS)
        acc = tl.zeros((live.shape[0], RANKS), tl.float32)
        for turn in range(TURNS * split // splits, TURNS * (split + 1) // splits):
            column = turn // (WIDTH // STEP)
            k = turn * STEP + tl.arange(0, STEP)[None, :]
            x = tl.load(inputs + k, _within(live, k, K, K % WIDTH == 0), 0.0)
            if RANKS == RANK:
                a = _tile(pool, pages, first + block * COLUMNS + column, RANK, WIDTH, PAGE_TILES)
            else:  # several tiles, one above the other, each in its own page
                blocks_here = block + tl.arange(0, RANKS // RANK)[:, None, None]
                index = first + tl.minimum(blocks_here, blocks - 1) * COLUMNS + column  # past the last, any will do
                page = tl.load(pages + index // PAGE_TILES).to(tl.int64)
                tiles = pool + (page * PAGE_TILES + index % PAGE_TILES) * (RANK * WIDTH) + turn % 2 * STEP
                within = tl.arange(0, RANK)[None, :, None] * WIDTH + tl.arange(0, STEP)[None, None, :]
                a = tl.reshape(tl.load(tiles + within), (RANKS, STEP))
            acc = tl.dot(x, tl.trans(a), acc, input_precision="ieee")
        tl.store(out + rank[None, :], acc, live)


@triton.jit(do_not_specialize=["module", "slot_pages"])
def shrink(
    x: tl.tensor, low: tl.tensor, module: int, spans: tl.tensor,
    pool: tl.tensor, pages: tl.tensor, modules: tl.tensor, slot_pages: int,
    K: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr,
    MODULES: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """low[token, part, split] = x[token] @ A. Splits are summed later, so there are no atomics.

    An adapter of more than one block of ranks takes RANKS of them in each pass over x.
    """
    tl.static_assert(MAX_RANK % RANKS == 0)  # a pass writes all its ranks, used or not
    part, split = tl.program_id(0), tl.program_id(1)
    for i in range(tl.program_id(2), tl.load(spans), tl.num_programs(2)):
        token, live, slot = _span(spans, i, ROWS)
        entry = modules + (slot * MODULES + module + part) * 3
        first = tl.load(entry)
        blocks = tl.load(entry + 2)
        own = pages + slot * slot_pages
        out = low + ((token * 3 + part) * tl.num_programs(1) + split) * MAX_RANK
        if RANKS > RANK and blocks > 1:
            _shrink_ranks(x + token * K, out, live, pool, own, first, blocks, K, RANKS, WIDTH, PAGE_TILES)
        else:
            _shrink_ranks(x + token * K, out, live, pool, own, first, blocks, K, RANK, WIDTH, PAGE_TILES)


@triton.jit(do_not_specialize=["module", "splits"])
def sum_low(
    split_low: tl.tensor, low: tl.tensor, splits: int, module: int, spans: tl.tensor, modules: tl.tensor,
    ROWS: tl.constexpr, MOST_SPLITS: tl.constexpr, MODULES: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """low[token, part, 0] = the sum of split_low[token, part], so that each program of `expand` reads only that."""
    part = tl.program_id(0)
    split = tl.arange(0, MOST_SPLITS)[:, None, None]
    for i in range(tl.program_id(1), tl.load(spans), tl.num_programs(1)):
        token, live, slot = _span(spans, i, ROWS)
        row = token * 3 + part
        for block in range(tl.load(modules + (slot * MODULES + module + part) * 3 + 2)):
            rank = block * RANK + tl.arange(0, RANK)[None, :]
            at = (row * splits * MAX_RANK + rank)[None, :, :] + split * MAX_RANK
            terms = tl.load(split_low + at, live[None, :, :] & (split < splits), 0.0)  # (MOST_SPLITS, ROWS, RANK)
            tl.store(low + row * MAX_RANK + rank, tl.sum(terms, 0), live)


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
