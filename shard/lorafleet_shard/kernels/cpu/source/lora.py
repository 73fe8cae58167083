"""Punica's SGMV (segmented gather matrix-vector multiplication), for any mix of adapters and ranks in one batch.

Shrink computes low = x @ A.T, and expand computes y += low @ B.T. Both read straight from the paged LoRA pool, in
decode and in prefill. B has the adapter's scale multiplied in.

The pool stores A as (rank, inputs) and B transposed, as (rank, outputs), both cut into pool tiles; see
`config.lora_layout`. On a CPU a pool tile is `width` consecutive elements of one row. An adapter's rows follow each
other, so a decode step reads it as one stream, four rows at a time.
"""

from typing import NamedTuple

from lorafleet_shard.kernels.cpu.source.jit import ceil_div, inline, split_evenly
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
from lorafleet_shard.kernels.cpu.source.tiles import (
    PANEL,
    ROWS,
    Tile,
    add_four_products,
    add_outer,
    count_tiles,
    with_tile,
)
from lorafleet_shard.kernels.cpu.source.vectors import (
    LANES,
    Vector,
    concat_four,
    load,
    load_masked,
    reduce_quarters,
    store,
    store_masked,
)

# Shrink keeps the dot products of this many tokens with this many rows of A in registers.
SHRINK_TOKENS = 2
RANKS_AT_ONCE = 4
SHRINK_LANES = RANKS_AT_ONCE * LANES
LINE_FLOATS = 16  # the float32 values in a cache line
FEW_TOKENS = 4  # up to this many, expand is bound by memory: reading B takes longer than multiplying by it


class PagedAdapter(NamedTuple):
    """What it takes to find one adapter's tiles in the pool."""

    pool: Stored
    pages: Ints  # the adapter's row of the page table
    page_shift: int  # log2 of the tiles in a page
    width: int  # the elements in a tile


class PagedMatrix(NamedTuple):
    """A, or B transposed, within an adapter. Each row takes ceil(size / width) consecutive tiles."""

    first_tile: int
    rank: int  # the number of rows
    size: int  # the elements in each row


@inline
def add_lora(
    job: int, jobs: int, x: Floats, y: Floats, inputs: int, outputs0: int, outputs1: int, outputs2: int,
    first_module: int, projections: int, spans: Ints, jobs_per_span: int,
    pool: Stored, page_table: Ints, max_pages: int, page_shift: int, width: int, module_table: Ints, modules: int,
) -> None:  # fmt: skip
    """Shrink and expand, fused: y += x @ A.T @ B.T, for up to three projections of one input, such as q, k and v.

    A span is SGMV's segment: consecutive tokens with the same adapter. A job has some of one span's projections.

    x             (tokens, inputs)
    y             (tokens, outputs0 + outputs1 + outputs2): the projections' outputs, side by side
    first_module  the first projection's index in `module_table`; the others follow it
    spans         (spans, 3): the first token, the number of tokens, and the adapter's slot
    pool          (pages, 2 ** page_shift, width)
    page_table    (slots, max_pages): each adapter's pages of the pool, in order
    module_table  (slots, modules, 3): the first tile of A, the first tile of B, and the rank, which is 0 for no LoRA
    """
    span = spans + 3 * (job // jobs_per_span)
    first_token = span[0]
    token_count = span[1]
    slot = span[2]
    adapter = PagedAdapter(pool, page_table + slot * max_pages, page_shift, width)
    entries = module_table + 3 * (slot * modules + first_module)
    y_stride = outputs0 + outputs1 + outputs2
    start, stop = split_evenly(job % jobs_per_span, jobs_per_span, projections)
    max_rank = 0
    for projection in range(start, stop):
        max_rank = max(max_rank, entries[3 * projection + 2])
    low_stride = ceil_div(max_rank, RANKS_AT_ONCE) * RANKS_AT_ONCE
    low = stack_floats(token_count * low_stride)
    row_starts = stack_longs(max_rank)
    for projection in range(start, stop):
        entry = entries + 3 * projection
        a_tile = entry[0]
        b_tile = entry[1]
        rank = entry[2]
        outputs = (outputs0, outputs1, outputs2)[projection]
        first_output = (0, outputs0, outputs0 + outputs1)[projection]
        span_y = y + (first_token * y_stride + first_output)
        span_x = x + first_token * inputs
        shrink(span_x, token_count, adapter, PagedMatrix(a_tile, rank, inputs), low, low_stride)
        expand(low, low_stride, token_count, adapter, PagedMatrix(b_tile, rank, outputs), span_y, y_stride, row_starts)


@inline
def locate(adapter: PagedAdapter, tile: int) -> int:
    """Translates the number of one of the adapter's tiles, through its page table, to an offset in the pool."""
    _, pages, page_shift, width = adapter
    page: int = pages[tile >> page_shift]
    tile_in_page = tile & ((1 << page_shift) - 1)
    return ((page << page_shift) + tile_in_page) * width


@inline
def shrink(x: Floats, tokens: int, adapter: PagedAdapter, a: PagedMatrix, low: Floats, low_stride: int) -> None:
    """low (tokens, rank) = x (tokens, inputs) @ A.T."""
    _, rank, inputs = a
    for first_rank in range(0, rank, RANKS_AT_ONCE):
        for token in range(0, tokens, SHRINK_TOKENS):
            arguments = (x + token * inputs, adapter, a, first_rank, low + token * low_stride, low_stride)
            height = min(SHRINK_TOKENS, tokens - token)
            with_tile(_shrink_micro_kernel, height, SHRINK_TOKENS, SHRINK_LANES, arguments)


@inline
def _shrink_micro_kernel(
    sums: Tile, x: Floats, adapter: PagedAdapter, a: PagedMatrix, first_rank: int, low: Floats, low_stride: int
) -> None:
    """The dot products of one or two tokens with the four rows of A from `first_rank` on.

    If fewer rows are left, the last is repeated. Those results land in the padding of `low`, which is never read.
    """
    pool, _, _, width = adapter
    first_tile, rank, inputs = a
    row_tiles = ceil_div(inputs, width)
    ahead = RANKS_AT_ONCE * row_tiles * width  # the distance to the next four rows, which are prefetched
    for column in range(row_tiles):
        row0 = pool + locate(adapter, first_tile + first_rank * row_tiles + column)
        row1 = pool + locate(adapter, first_tile + min(first_rank + 1, rank - 1) * row_tiles + column)
        row2 = pool + locate(adapter, first_tile + min(first_rank + 2, rank - 1) * row_tiles + column)
        row3 = pool + locate(adapter, first_tile + min(first_rank + 3, rank - 1) * row_tiles + column)
        x_part = x + column * width
        size = min(width, inputs - column * width)
        whole_lines = size // LINE_FLOATS * LINE_FLOATS
        for line in range(0, whole_lines, LINE_FLOATS):
            prefetch(row0 + (line + ahead))
            prefetch(row1 + (line + ahead))
            prefetch(row2 + (line + ahead))
            prefetch(row3 + (line + ahead))
            for offset in range(0, LINE_FLOATS, LANES):
                i = line + offset
                sums = add_four_products(sums, x_part + i, inputs, LANES, load_four(row0, row1, row2, row3, i))
        for i in range(whole_lines, size, LANES):
            sums = add_four_products(sums, x_part + i, inputs, size - i, load_four(row0, row1, row2, row3, i))
    for token in range(len(sums)):
        store(low + (token * low_stride + first_rank), reduce_quarters(sums[token]))


@inline
def load_four(row0: Stored, row1: Stored, row2: Stored, row3: Stored, i: int) -> Vector:
    """One register from each of four rows, end to end."""
    return concat_four(load(row0 + i, LANES), load(row1 + i, LANES), load(row2 + i, LANES), load(row3 + i, LANES))


@inline
def expand(
    low: Floats, low_stride: int, tokens: int, adapter: PagedAdapter, b: PagedMatrix,
    y: Floats, y_stride: int, row_starts: Longs,
) -> None:  # fmt: skip
    """y (tokens, outputs) += low (tokens, rank) @ B.T. `row_starts` is scratch, with room for `rank` offsets.

    For a few tokens, it takes four rows of B.T at a time, and so reads the pool in the order of memory. For more, it
    takes all rows at once, and so passes over y only once.
    """
    pool, _, _, width = adapter
    first_tile, rank, outputs = b
    row_tiles = ceil_div(outputs, width)
    token_tiles = count_tiles(tokens)
    ranks_at_once = RANKS_AT_ONCE if tokens <= FEW_TOKENS else max(1, rank)
    # How far ahead to prefetch: to the next four rows, or to the next pool tile of the same row.
    ahead = RANKS_AT_ONCE * row_tiles * width if tokens <= FEW_TOKENS else width
    for first_rank in range(0, rank, ranks_at_once):
        ranks = min(ranks_at_once, rank - first_rank)
        for column in range(row_tiles):
            for row in range(ranks):
                row_starts[row] = locate(adapter, first_tile + (first_rank + row) * row_tiles + column)
            size = min(width, outputs - column * width)
            for token_tile in range(token_tiles):
                start, stop = split_evenly(token_tile, token_tiles, tokens)
                low_part = low + (start * low_stride + first_rank)
                y_part = y + (start * y_stride + column * width)
                arguments = (low_part, low_stride, pool, row_starts, ranks, ahead, y_part, y_stride, size)
                with_tile(_expand_micro_kernel, stop - start, ROWS, PANEL, arguments)


@inline
def _expand_micro_kernel(
    zeros: Tile, low: Floats, low_stride: int, pool: Stored, row_starts: Longs, ranks: int, ahead: int,
    y: Floats, y_stride: int, size: int,
) -> None:  # fmt: skip
    """y (tokens, size) += low (tokens, ranks) @ the pool tiles at `row_starts`, for one register tile of tokens."""
    for column in range(0, size, PANEL):
        sums = zeros
        for row in range(ranks):
            weights = pool + (row_starts[row] + column)
            for line in range(0, PANEL, LINE_FLOATS):
                prefetch(weights + (ahead + line))
            sums = add_outer(sums, low + row, low_stride, load(weights, PANEL))
        for token in range(len(sums)):
            out = y + (token * y_stride + column)
            if len(sums) > FEW_TOKENS:
                prefetch(out + len(sums) * y_stride)  # for the next tile of tokens
            store_masked(out, load_masked(out, PANEL, size - column) + sums[token], size - column)


@inline
def adjust(
    job: int, jobs: int, y: Floats, tokens: int, size: int, weight: Stored, affine_id: int,
    lora_slots: Ints, pool: Stored, page_table: Ints, max_pages: int, page_shift: int, width: int,
    affine_table: Ints, affines: int,
) -> None:  # fmt: skip
    """y = y * (weight + gain) + shift, with the gain and shift of each token's adapter. A job has some tokens.

    This serves DoRA's magnitudes, and an adapter's own biases and norm weights. The pool is as for `add_lora`.

    y             (tokens, size)
    weight        (size,): the base model's norm weight, or null for ones
    affine_id     the column of `affine_table` for this place in the model
    lora_slots    (tokens,): the slot of each token's adapter
    affine_table  (slots, affines): the gain's first tile plus 1, or 0 for none; the shift's tiles follow the gain's
    """
    row_tiles = ceil_div(size, width)
    start, stop = split_evenly(job, jobs, tokens)
    for token in range(start, stop):
        slot = lora_slots[token]
        first_tile = affine_table[slot * affines + affine_id] - 1
        row = y + token * size
        if first_tile < 0:
            if is_given(weight):
                for i in range(size):
                    row[i] *= weight[i]
            continue
        adapter = PagedAdapter(pool, page_table + slot * max_pages, page_shift, width)
        for column in range(row_tiles):
            gain = pool + locate(adapter, first_tile + column)
            shift = pool + locate(adapter, first_tile + row_tiles + column)
            for i in range(min(width, size - column * width)):
                index = column * width + i
                weighted = row[index] * weight[index] if is_given(weight) else row[index]
                row[index] = weighted + row[index] * gain[i] + shift[i]
