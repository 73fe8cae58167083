"""LoRA straight from the paged pool, for any mix of adapters and ranks, in decode and in prefill.

On a CPU, a tile of the pool is `width` elements of one row of A, or of B transposed; see `adapters.layout`. A span is
a few tokens that share an adapter, and `spans` has (first token, token count, slot) for each. `shrink` writes x @ A.T
to `low`, which is (tokens, projections, MAX_RANK), and `expand` adds low @ B.T to the base product.
"""

from lorafleet_proto import MAX_RANK
from lorafleet_shard.kernels.cpu.source import PROJECTIONS_IN_LINEAR
from lorafleet_shard.kernels.cpu.source.jit import ceil_div, inline, share
from lorafleet_shard.kernels.cpu.source.pointers import Floats, Ints, Longs, Stored, is_given, prefetch, stack_longs
from lorafleet_shard.kernels.cpu.source.tiles import PANEL, ROWS, Tile, add_outer, add_products, count_tiles, with_tile
from lorafleet_shard.kernels.cpu.source.vectors import (
    LANES,
    join_four,
    load,
    load_some,
    store,
    store_some,
    total_quarters,
)

LOW_STRIDE = PROJECTIONS_IN_LINEAR * MAX_RANK
# `shrink` keeps the dot products of this many tokens and ranks in registers.
DOT_TOKENS = 3
DOT_RANKS = 4
DOT_LANES = DOT_RANKS * LANES
LINE = 16  # float32 values in a cache line

Adapter = tuple[Stored, Ints, int, int]  # the pool, one adapter's page table, log2 of a page's tiles, a tile's width


@inline
def _locate(adapter: Adapter, tile: int) -> int:
    """Where one of the adapter's tiles starts in the pool."""
    _, pages, page_shift, width = adapter
    within = tile & ((1 << page_shift) - 1)
    return int(((pages[tile >> page_shift] << page_shift) + within) * width)


@inline
def shrink(
    job: int, jobs: int, x: Floats, low: Floats, inputs: int, module: int, projections: int, splits: int,
    spans: Ints, pool: Stored, page_table: Ints, slot_pages: int, page_shift: int, width: int,
    tables: Ints, modules: int,
) -> None:  # fmt: skip
    """A job has one span, one projection, and one of `splits` shares of its ranks."""
    span = spans + 3 * (job // splits // projections)
    projection = job // splits % projections
    first, count, slot = span[0], span[1], span[2]
    entry = tables + 3 * (slot * modules + module + projection)
    a, rank = entry[0], entry[2]
    adapter = (pool, page_table + slot * slot_pages, page_shift, width)
    tiles = ceil_div(count, DOT_TOKENS)
    first_group, last_group = share(job % splits, splits, ceil_div(rank, DOT_RANKS))
    for group in range(first_group, last_group):
        for tile in range(tiles):
            start, stop = share(tile, tiles, count)
            own_x = x + (first + start) * inputs
            own_low = low + ((first + start) * LOW_STRIDE + projection * MAX_RANK)
            arguments = (own_x, own_low, inputs, adapter, a, group * DOT_RANKS, rank)
            with_tile(_dot_products, stop - start, DOT_TOKENS, DOT_LANES, arguments)


@inline
def _dot_products(
    sums: Tile, x: Floats, low: Floats, inputs: int, adapter: Adapter, a: int, first_rank: int, rank: int
) -> None:
    """With four rows of A. Past the last row, that one stands in, and its results are never read."""
    pool, _, _, width = adapter
    columns = ceil_div(inputs, width)
    ahead = DOT_RANKS * columns * width  # the next four rows
    for column in range(columns):
        row0 = pool + _locate(adapter, a + first_rank * columns + column)
        row1 = pool + _locate(adapter, a + min(first_rank + 1, rank - 1) * columns + column)
        row2 = pool + _locate(adapter, a + min(first_rank + 2, rank - 1) * columns + column)
        row3 = pool + _locate(adapter, a + min(first_rank + 3, rank - 1) * columns + column)
        own = x + column * width
        size = min(width, inputs - column * width)
        whole = size // LINE * LINE
        for line in range(0, whole, LINE):
            prefetch(row0 + (line + ahead))
            prefetch(row1 + (line + ahead))
            prefetch(row2 + (line + ahead))
            prefetch(row3 + (line + ahead))
            for within in range(0, LINE, LANES):
                at = line + within
                sums = add_products(sums, own + at, inputs, LANES, _load_four(row0, row1, row2, row3, at))
        for at in range(whole, size, LANES):
            sums = add_products(sums, own + at, inputs, size - at, _load_four(row0, row1, row2, row3, at))
    for token in range(len(sums)):
        store(low + (token * LOW_STRIDE + first_rank), total_quarters(sums[token]))


@inline
def _load_four(row0: Stored, row1: Stored, row2: Stored, row3: Stored, at: int) -> Tile:
    return join_four(load(row0 + at, LANES), load(row1 + at, LANES), load(row2 + at, LANES), load(row3 + at, LANES))


@inline
def expand(
    job: int, jobs: int, y: Floats, low: Floats, outputs0: int, outputs1: int, outputs2: int,
    module: int, projections: int, splits: int,
    spans: Ints, pool: Stored, page_table: Ints, slot_pages: int, page_shift: int, width: int,
    tables: Ints, modules: int,
) -> None:  # fmt: skip
    """A job has one span, one projection, and one of `splits` shares of its outputs. `y` has the projections joined."""
    span = spans + 3 * (job // splits // projections)
    projection = job // splits % projections
    first, count, slot = span[0], span[1], span[2]
    entry = tables + 3 * (slot * modules + module + projection)
    b, rank = entry[1], entry[2]
    if rank == 0:
        return
    adapter = (pool, page_table + slot * slot_pages, page_shift, width)
    outputs = (outputs0, outputs1, outputs2)[projection]
    before = (0, outputs0, outputs0 + outputs1)[projection]
    stride = outputs0 + outputs1 + outputs2
    columns = ceil_div(outputs, width)
    tiles = count_tiles(count)
    rows = stack_longs(MAX_RANK)  # where this column of each row of B lies
    first_column, last_column = share(job % splits, splits, columns)
    for column in range(first_column, last_column):
        for r in range(rank):
            rows[r] = _locate(adapter, b + r * columns + column)
        size = min(width, outputs - column * width)
        for tile in range(tiles):
            start, stop = share(tile, tiles, count)
            own_y = y + ((first + start) * stride + before + column * width)
            own_low = low + ((first + start) * LOW_STRIDE + projection * MAX_RANK)
            with_tile(_add_delta, stop - start, ROWS, PANEL, (own_y, stride, size, own_low, pool, rows, rank))


@inline
def _add_delta(zeros: Tile, y: Floats, stride: int, size: int, low: Floats, pool: Stored, rows: Longs, rank: int) -> None:
    for at in range(0, size, PANEL):
        sums = zeros
        for r in range(rank):
            weights = pool + (rows[r] + at)
            prefetch(weights + 4 * PANEL)
            sums = add_outer(sums, low + r, LOW_STRIDE, load(weights, PANEL))
        for token in range(len(sums)):
            own = y + (token * stride + at)
            store_some(own, load_some(own, PANEL, size - at) + sums[token], size - at)


@inline
def adjust(
    job: int, jobs: int, y: Floats, tokens: int, size: int, weight: Stored, site: int,
    slots: Ints, pool: Stored, page_table: Ints, slot_pages: int, page_shift: int, width: int,
    site_tables: Ints, sites: int,
) -> None:  # fmt: skip
    """y = y * (weight + gain) + shift, with the gain and shift of the token's adapter at this site. No weight is 1."""
    columns = ceil_div(size, width)
    start, stop = share(job, jobs, tokens)
    for token in range(start, stop):
        slot = slots[token]
        first = site_tables[slot * sites + site] - 1
        own = y + token * size
        if first < 0:
            if is_given(weight):
                for i in range(size):
                    own[i] *= weight[i]
            continue
        adapter = (pool, page_table + slot * slot_pages, page_shift, width)
        for column in range(columns):
            gain = pool + _locate(adapter, first + column)
            shift = pool + _locate(adapter, first + columns + column)
            for i in range(min(width, size - column * width)):
                at = column * width + i
                weighted = own[at] * weight[at] if is_given(weight) else own[at]
                own[at] = weighted + own[at] * gain[i] + shift[i]
