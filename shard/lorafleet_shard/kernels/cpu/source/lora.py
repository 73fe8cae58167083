"""LoRA straight from the paged pool, for any mix of adapters and ranks, in decode and in prefill.

On a CPU, a tile of the pool is `width` elements of one row of A, or of B transposed; see `adapters.layout`. An
adapter's rows follow each other, so a decode step reads it as one stream, four rows at a time.
"""

from lorafleet_shard.kernels.cpu.source.jit import ceil_div, inline, share
from lorafleet_shard.kernels.cpu.source.pointers import (
    Floats,
    Ints,
    Longs,
    Stored,
    is_given,
    prefetch,
    stack_floats,
    stack_longs,
)
from lorafleet_shard.kernels.cpu.source.tiles import PANEL, ROWS, Tile, add_outer, add_products, count_tiles, with_tile
from lorafleet_shard.kernels.cpu.source.vectors import (
    LANES,
    Vector,
    join_four,
    load,
    load_some,
    store,
    store_some,
    total_quarters,
)

# The dot products of this many tokens and rows of A stay in registers.
DOT_TOKENS = 2
DOT_RANKS = 4
DOT_LANES = DOT_RANKS * LANES
LINE = 16  # float32 values in a cache line
FEW_TOKENS = 4  # up to this, reading the adapter takes longer than multiplying by it

Adapter = tuple[Stored, Ints, int, int]  # the pool, one adapter's page table, log2 of a page's tiles, a tile's width
Matrix = tuple[int, int, int]  # A, or B transposed: its first tile, its rows, and the elements in each


@inline
def add_lora(
    job: int, jobs: int, x: Floats, y: Floats, inputs: int, outputs0: int, outputs1: int, outputs2: int,
    module: int, projections: int, spans: Ints, span_jobs: int,
    pool: Stored, page_table: Ints, slot_pages: int, page_shift: int, width: int, tables: Ints, modules: int,
) -> None:  # fmt: skip
    """y += x @ A.T @ B.T, for up to three projections of the same input, whose outputs lie side by side in y.

    A span is (first token, token count, slot), of tokens that share an adapter. `span_jobs` share its projections.
    """
    span = spans + 3 * (job // span_jobs)
    first = span[0]
    count = span[1]
    slot = span[2]
    adapter = (pool, page_table + slot * slot_pages, page_shift, width)
    entries = tables + 3 * (slot * modules + module)
    stride = outputs0 + outputs1 + outputs2
    start, stop = share(job % span_jobs, span_jobs, projections)
    most = 0
    for projection in range(start, stop):
        most = max(most, entries[3 * projection + 2])
    low_stride = ceil_div(most, DOT_RANKS) * DOT_RANKS
    low = stack_floats(count * low_stride)  # x @ A.T
    rows = stack_longs(most)
    for projection in range(start, stop):
        entry = entries + 3 * projection
        a = entry[0]
        b = entry[1]
        rank = entry[2]
        outputs = (outputs0, outputs1, outputs2)[projection]
        own_y = y + (first * stride + (0, outputs0, outputs0 + outputs1)[projection])
        _shrink(x + first * inputs, count, adapter, (a, rank, inputs), low, low_stride)
        _expand(low, low_stride, count, adapter, (b, rank, outputs), own_y, stride, rows)


@inline
def _locate(adapter: Adapter, tile: int) -> int:
    """Where one of the adapter's tiles starts in the pool."""
    _, pages, page_shift, width = adapter
    page: int = pages[tile >> page_shift]
    within = tile & ((1 << page_shift) - 1)
    return ((page << page_shift) + within) * width


@inline
def _shrink(x: Floats, tokens: int, adapter: Adapter, a: Matrix, low: Floats, low_stride: int) -> None:
    """low = x @ A.T."""
    _, rank, inputs = a
    for first_rank in range(0, rank, DOT_RANKS):
        for token in range(0, tokens, DOT_TOKENS):
            arguments = (x + token * inputs, adapter, a, first_rank, low + token * low_stride, low_stride)
            with_tile(_dot_products, min(DOT_TOKENS, tokens - token), DOT_TOKENS, DOT_LANES, arguments)


@inline
def _dot_products(
    sums: Tile, x: Floats, adapter: Adapter, a: Matrix, first_rank: int, low: Floats, low_stride: int
) -> None:
    """With four rows of A. Past the last row, that one stands in, and its results are never read."""
    pool, _, _, width = adapter
    first_tile, rank, inputs = a
    columns = ceil_div(inputs, width)
    ahead = DOT_RANKS * columns * width  # the next four rows
    for column in range(columns):
        row0 = pool + _locate(adapter, first_tile + first_rank * columns + column)
        row1 = pool + _locate(adapter, first_tile + min(first_rank + 1, rank - 1) * columns + column)
        row2 = pool + _locate(adapter, first_tile + min(first_rank + 2, rank - 1) * columns + column)
        row3 = pool + _locate(adapter, first_tile + min(first_rank + 3, rank - 1) * columns + column)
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
        store(low + (token * low_stride + first_rank), total_quarters(sums[token]))


@inline
def _load_four(row0: Stored, row1: Stored, row2: Stored, row3: Stored, at: int) -> Vector:
    return join_four(load(row0 + at, LANES), load(row1 + at, LANES), load(row2 + at, LANES), load(row3 + at, LANES))


@inline
def _expand(
    low: Floats, low_stride: int, tokens: int, adapter: Adapter, b: Matrix, y: Floats, stride: int, rows: Longs
) -> None:
    """y += low @ B.T. `rows` is scratch, for where one column's tiles lie.

    A few tokens take four rows at a time, in the order of memory. Many take all at once, to pass over y only once.
    """
    pool, _, _, width = adapter
    first_tile, rank, outputs = b
    columns = ceil_div(outputs, width)
    tiles = count_tiles(tokens)
    at_once = DOT_RANKS if tokens <= FEW_TOKENS else max(1, rank)
    ahead = DOT_RANKS * columns * width if tokens <= FEW_TOKENS else width
    for first_rank in range(0, rank, at_once):
        count = min(at_once, rank - first_rank)
        for column in range(columns):
            for r in range(count):
                rows[r] = _locate(adapter, first_tile + (first_rank + r) * columns + column)
            size = min(width, outputs - column * width)
            for tile in range(tiles):
                start, stop = share(tile, tiles, tokens)
                own_low = low + (start * low_stride + first_rank)
                own_y = y + (start * stride + column * width)
                arguments = (own_low, low_stride, pool, rows, count, ahead, own_y, stride, size)
                with_tile(_add_delta, stop - start, ROWS, PANEL, arguments)


@inline
def _add_delta(
    zeros: Tile, low: Floats, low_stride: int, pool: Stored, rows: Longs, count: int, ahead: int,
    y: Floats, stride: int, size: int,
) -> None:  # fmt: skip
    for at in range(0, size, PANEL):
        sums = zeros
        for r in range(count):
            weights = pool + (rows[r] + at)
            for line in range(0, PANEL, LINE):
                prefetch(weights + (ahead + line))
            sums = add_outer(sums, low + r, low_stride, load(weights, PANEL))
        for token in range(len(sums)):
            own = y + (token * stride + at)
            if len(sums) > FEW_TOKENS:
                prefetch(own + len(sums) * stride)  # for the next tile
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
