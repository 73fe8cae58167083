"""Latent attention with kv_b_proj folded into the queries and the results; `models.latent_attention` explains it.

The kernels run in this order: `rope_and_store`, `fold` and `fold_lora` for the queries, `attend`, and `fold` and
`fold_lora` for its results. They share these arguments:

    cache    (KV slots, latent_size + rope_size): each token's latent, then its RoPE key
    folded   (tokens, heads, latent_size + rope_size): the queries, in the same form
    module   kv_b_proj's id in the pool's tables, which are as in `lora`. Its outputs are (heads, key_size + value_size)
"""

import numpy as np

from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels.cpu.source.attention import CHUNK_KEYS, LOWEST_SCORE, SoftmaxState, update_softmax
from lorafleet_shard.kernels.cpu.source.jit import ceil_div, inline, split_evenly
from lorafleet_shard.kernels.cpu.source.lora import PagedAdapter, load_four, locate
from lorafleet_shard.kernels.cpu.source.pointers import Floats, Ints, Stored, prefetch, stack_floats
from lorafleet_shard.kernels.cpu.source.tiles import (
    PANEL,
    ROWS,
    Tile,
    add_four_products,
    add_outer,
    count_tiles,
    with_tile,
)
from lorafleet_shard.kernels.cpu.source.vectors import LANES, load, reduce_quarters, store

# Scores are the dot products of this many queries with four keys at a time, which stay in registers.
SCORE_QUERIES = 2
SCORE_LANES = 4 * LANES
FOLD_INPUTS = 16  # the rows of a head's weight that `fold` takes at a time, so that it reads memory nearly in order


@inline
def rope_and_store(
    job: int, jobs: int, queries: Floats, latents: Floats, rope_keys: Floats, contents: Floats, folded: Floats,
    cache: Stored, tokens: int, positions: Ints, slot_mapping: Ints, cos_sin_cache: Floats, interleave: int,
    heads: int, key_size: int, value_size: int, latent_size: int, rope_size: int, scale: float,
    module: int, lora_slots: Ints, pool: Stored, page_table: Ints, max_pages: int, page_shift: int, width: int,
    affine_table: Ints, affines: int,
) -> None:  # fmt: skip
    """Applies RoPE, writes to the cache, and parts each query in two, both times `scale`. A job has some tokens.

    The part with RoPE goes to `folded`. The other goes to `contents`, with any gain that the adapter has on the keys.
    A shift of the keys adds the same to all of a query's scores, and so changes nothing.

    queries    (tokens, heads, key_size + rope_size)
    latents    (tokens, latent_size)
    rope_keys  (tokens, rope_size)
    contents   (tokens, heads, key_size)
    """
    row_size = latent_size + rope_size
    gain = stack_floats(key_size)
    start, stop = split_evenly(job, jobs, tokens)
    for token in range(start, stop):
        cos_sin = cos_sin_cache + positions[token] * rope_size
        cached = cache + slot_mapping[token] * row_size
        for i in range(latent_size):
            cached[i] = latents[token * latent_size + i]
        _rope(rope_keys + token * rope_size, cached + latent_size, cos_sin, rope_size // 2, interleave, np.float32(1))

        slot = lora_slots[token]
        adapter = PagedAdapter(pool, page_table + slot * max_pages, page_shift, width)
        gain_tile = affine_table[slot * affines + module] - 1
        for head in range(heads):
            row = token * heads + head
            query = queries + row * (key_size + rope_size)
            content = contents + row * key_size
            _rope(query + key_size, folded + (row * row_size + latent_size), cos_sin, rope_size // 2, interleave, scale)
            for i in range(key_size):
                content[i] = query[i] * scale
            if gain_tile >= 0:
                _read(adapter, gain_tile, head * (key_size + value_size), key_size, gain)
                for i in range(key_size):
                    content[i] += content[i] * gain[i]


@inline
def _rope(vector: Floats, out: Stored, cos_sin: Floats, pairs: int, interleave: int, scale: float) -> None:
    """However `vector` pairs its elements, `out` gets the first of every pair, and then the second."""
    for i in range(pairs):
        first = scale * vector[2 * i if interleave else i]
        second = scale * vector[2 * i + 1 if interleave else pairs + i]
        out[i] = first * cos_sin[i] - second * cos_sin[pairs + i]
        out[pairs + i] = second * cos_sin[i] + first * cos_sin[pairs + i]


@inline
def _read(adapter: PagedAdapter, first_tile: int, start: int, count: int, out: Floats) -> None:
    """Copies `count` elements, from `start` on, of the adapter's row that begins at this tile."""
    pool, _, _, width = adapter
    for column in range(start // width, ceil_div(start + count, width)):
        begin = max(start, column * width)
        source = pool + (locate(adapter, first_tile + column) + begin - column * width)
        target = out + (begin - start)
        for i in range(min(start + count, (column + 1) * width) - begin):
            target[i] = source[i]


@inline
def fold(
    job: int, jobs: int, x: Floats, y: Floats, tokens: int, heads: int, inputs: int, outputs: int, y_size: int,
    weight: Stored,
) -> None:  # fmt: skip
    """A matmul for each head: y[token, head, :outputs] = x[token, head] @ weight[head]. A job has one head.

    x       (tokens, heads, inputs)
    y       (tokens, heads, y_size)
    weight  (heads, inputs, outputs)
    """
    head = job % heads
    start, stop = split_evenly(job // heads, jobs // heads, tokens)
    x_stride = heads * inputs
    y_stride = heads * y_size
    own_x = x + (start * x_stride + head * inputs)
    own_y = y + (start * y_stride + head * y_size)
    for token in range(stop - start):
        for i in range(outputs):
            own_y[token * y_stride + i] = 0
    for first in range(0, inputs, FOLD_INPUTS):
        rows = weight + (head * inputs + first) * outputs
        count = min(FOLD_INPUTS, inputs - first)
        _add_product(own_x + first, x_stride, stop - start, rows, outputs, count, outputs, own_y, y_stride)


@inline
def _add_product(
    x: Floats, x_stride: int, rows: int, matrix: Stored, matrix_stride: int, inputs: int, outputs: int,
    y: Floats, y_stride: int,
) -> None:  # fmt: skip
    """y (rows, outputs) += x (rows, inputs) @ matrix (inputs, outputs). Nothing past a row's end is read."""
    whole_panels = outputs // PANEL * PANEL
    tiles = count_tiles(rows)
    for tile in range(tiles):
        start, stop = split_evenly(tile, tiles, rows)
        tile_x = x + start * x_stride
        arguments = (tile_x, x_stride, matrix, matrix_stride, inputs, whole_panels, y + start * y_stride, y_stride)
        with_tile(_product_micro_kernel, stop - start, ROWS, PANEL, arguments)
    for column in range(whole_panels, outputs):
        for row in range(rows):
            for i in range(inputs):
                y[row * y_stride + column] += x[row * x_stride + i] * matrix[i * matrix_stride + column]


@inline
def _product_micro_kernel(
    zeros: Tile, x: Floats, x_stride: int, matrix: Stored, matrix_stride: int, inputs: int, outputs: int,
    y: Floats, y_stride: int,
) -> None:  # fmt: skip
    """It prefetches as many rows of the matrix as it reads, from those that follow."""
    for column in range(0, outputs, PANEL):
        sums = zeros
        for i in range(inputs):
            weights = matrix + (i * matrix_stride + column)
            prefetch(weights + inputs * matrix_stride)
            sums = add_outer(sums, x + i, x_stride, load(weights, PANEL))
        for row in range(len(sums)):
            out = y + (row * y_stride + column)
            store(out, load(out, PANEL) + sums[row])


@inline
def fold_lora(
    job: int, jobs: int, x: Floats, y: Floats, for_values: int,
    heads: int, key_size: int, value_size: int, latent_size: int, rope_size: int,
    module: int, spans: Ints, pool: Stored, page_table: Ints, max_pages: int, page_shift: int, width: int,
    module_table: Ints, modules: int, affine_table: Ints, affines: int,
) -> None:  # fmt: skip
    """Adds each token's own LoRA to what `fold` made of the same x and y. A job has one head of one span.

    For the queries, y += x @ B @ A, with the head's key rows of B. For the values, y += x @ A.T @ B.T, with its value
    rows, and any gain and shift of the adapter follow.
    """
    span = spans + 3 * (job // heads)
    head = job % heads
    slot = span[2]
    adapter = PagedAdapter(pool, page_table + slot * max_pages, page_shift, width)
    entry = module_table + 3 * (slot * modules + module)
    a_tiles = ceil_div(latent_size, width)  # in one row
    b_tiles = ceil_div(heads * (key_size + value_size), width)
    b_start = head * (key_size + value_size) + (key_size if for_values else 0)
    b_size = value_size if for_values else key_size
    a_row = stack_floats(latent_size)
    b_row = stack_floats(b_size)
    shift = stack_floats(value_size)
    shrink, inputs = (a_row, latent_size) if for_values else (b_row, key_size)
    expand, outputs = (b_row, value_size) if for_values else (a_row, latent_size)
    y_size = value_size if for_values else latent_size + rope_size
    for rank in range(entry[2]):
        _read(adapter, entry[0] + rank * a_tiles, 0, latent_size, a_row)
        _read(adapter, entry[1] + rank * b_tiles, b_start, b_size, b_row)
        for token in range(span[0], span[0] + span[1]):
            own_x = x + (token * heads + head) * inputs
            own_y = y + (token * heads + head) * y_size
            low = np.float32(0)
            for i in range(inputs):
                low += own_x[i] * shrink[i]
            for i in range(outputs):
                own_y[i] += low * expand[i]

    gain_tile = affine_table[slot * affines + module] - 1
    if for_values and gain_tile >= 0:
        gain = b_row
        _read(adapter, gain_tile, b_start, value_size, gain)
        _read(adapter, gain_tile + b_tiles, b_start, value_size, shift)
        for token in range(span[0], span[0] + span[1]):
            own_y = y + (token * heads + head) * value_size
            for i in range(value_size):
                own_y[i] += own_y[i] * gain[i] + shift[i]


@inline
def attend(
    job: int, jobs: int, folded: Floats, out: Floats, cache: Stored, items: Ints, jobs_per_item: int,
    block_table: Ints, max_blocks: int, heads: int, latent_size: int, rope_size: int,
) -> None:  # fmt: skip
    """As `attention.attend`, where all heads have the same keys, and the latents in those keys are the values too.

    A job has some of the queries of one work item, which are its tokens times the heads.

    out  (tokens, heads, latent_size)
    """
    item = items + 4 * (job // jobs_per_item)
    first_position = item[2]
    block_ids = block_table + item[3] * max_blocks
    start, stop = split_evenly(job % jobs_per_item, jobs_per_item, item[1] * heads)
    query_count = stop - start
    first_row = item[0] * heads + start
    row_size = latent_size + rope_size
    queries = folded + first_row * row_size

    padded_size = ceil_div(latent_size, PANEL) * PANEL
    max_scores = stack_floats(query_count)
    exp_sums = stack_floats(query_count)
    accumulators = stack_floats(query_count * padded_size)
    scores = stack_floats(query_count * CHUNK_KEYS)
    for query in range(query_count):
        max_scores[query] = LOWEST_SCORE
        exp_sums[query] = 0
    for i in range(query_count * padded_size):
        accumulators[i] = 0

    end = first_position + (stop - 1) // heads + 1  # of the keys that the last query sees
    for chunk_start in range(0, end, CHUNK_KEYS):
        key_count = min(CHUNK_KEYS, end - chunk_start)
        for key in range(0, key_count, 4):
            block, offset = divmod(chunk_start + key, BLOCK_TOKENS)
            keys = cache + (block_ids[block] * BLOCK_TOKENS + offset) * row_size
            for query in range(0, query_count, SCORE_QUERIES):
                arguments = (queries + query * row_size, keys, row_size, scores + (query * CHUNK_KEYS + key))
                height = min(SCORE_QUERIES, query_count - query)
                with_tile(_score_four_keys, height, SCORE_QUERIES, SCORE_LANES, arguments)
        for query in range(query_count):
            visible_stop = first_position + (start + query) // heads + 1 - chunk_start
            state = SoftmaxState(max_scores + query, exp_sums + query, accumulators + query * padded_size, padded_size)
            update_softmax(scores + query * CHUNK_KEYS, key_count, 0, visible_stop, np.float32(0), state)
        for key in range(0, key_count, BLOCK_TOKENS):
            values = cache + block_ids[(chunk_start + key) // BLOCK_TOKENS] * BLOCK_TOKENS * row_size
            count = min(BLOCK_TOKENS, key_count - key)
            _add_product(
                scores + key, CHUNK_KEYS, query_count, values, row_size, count, latent_size, accumulators, padded_size
            )

    for query in range(query_count):
        result = out + (first_row + query) * latent_size
        for i in range(latent_size):
            result[i] = accumulators[query * padded_size + i] / exp_sums[query]


@inline
def _score_four_keys(sums: Tile, queries: Floats, keys: Stored, size: int, scores: Floats) -> None:
    """The micro-kernel for Q @ K.T: scores (rows, CHUNK_KEYS)[:, :4] = queries (rows, size) @ keys (4, size).T."""
    whole_vectors = size // LANES * LANES
    for i in range(0, whole_vectors, LANES):
        four = load_four(keys, keys + size, keys + 2 * size, keys + 3 * size, i)
        sums = add_four_products(sums, queries + i, size, LANES, four)
    for query in range(len(sums)):
        store(scores + query * CHUNK_KEYS, reduce_quarters(sums[query]))
    for i in range(whole_vectors, size):
        for query in range(len(sums)):
            for key in range(4):
                scores[query * CHUNK_KEYS + key] += queries[query * size + i] * keys[key * size + i]
