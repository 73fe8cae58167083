"""Paged attention with an online softmax, for prefill and decode alike, on the KV cache where it lies.

The CPU's order of a layer's cache suits its tiles. Keys are (blocks, KV heads, head size, BLOCK_TOKENS), so that one
vector meets all of a block's positions. Values are (blocks, KV heads, BLOCK_TOKENS, head size).
Queries are (KV heads, tokens, group, head size), where a group is the query heads that share a KV head. So the queries
that read the same keys are the rows of one matrix.
"""

import math

import numpy as np

from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels.cpu.source.jit import ceil_div, inline, share
from lorafleet_shard.kernels.cpu.source.pointers import Floats, Ints, Stored, is_given, prefetch, stack_floats
from lorafleet_shard.kernels.cpu.source.pointwise import inverse_rms
from lorafleet_shard.kernels.cpu.source.tiles import PANEL, ROWS, Tile, add_outer, count_tiles, with_tile
from lorafleet_shard.kernels.cpu.source.vectors import (
    Vector,
    exp,
    keep_lanes,
    largest,
    load,
    maximum,
    splat,
    store,
    times_sigmoid,
    total,
)

CHUNK = 256  # the keys that are scored between two updates of the softmax
LOWEST = -3e38  # finite, so that a row that has seen no key yet gives no NaN

Cache = tuple[Stored, Ints, int, int]  # one KV head's keys or values, a chunk's blocks, a block's stride, the head size


@inline
def rope_and_store(
    job: int, jobs: int, qkv: Floats, queries: Floats, keys: Stored, values: Stored, tokens: int,
    positions: Ints, places: Ints, heads: int, kv_heads: int, size: int,
    qk_norm: Stored, eps: float, angles: Floats, pairs: int, scale: float,
) -> None:  # fmt: skip
    """Norms and rotates queries and keys, scales the queries, and puts keys and values into the cache."""
    group = heads // kv_heads
    head = stack_floats(size)
    start, stop = share(job, jobs, tokens)
    for token in range(start, stop):
        own = qkv + token * (heads + 2 * kv_heads) * size
        own_angles = angles + positions[token] * 2 * pairs
        block, within = divmod(places[token], BLOCK_TOKENS)
        for number in range(heads + kv_heads):
            is_query = number < heads
            for i in range(size):
                head[i] = own[number * size + i]
            if is_given(qk_norm):
                _norm(head, size, qk_norm if is_query else qk_norm + size, eps)
            _rotate(head, own_angles, pairs)
            if is_query:
                query = queries + ((number // group * tokens + token) * group + number % group) * size
                for i in range(size):
                    query[i] = head[i] * scale
            else:
                cached = (block * kv_heads + number - heads) * BLOCK_TOKENS * size
                for i in range(size):
                    keys[cached + i * BLOCK_TOKENS + within] = head[i]
                for i in range(size):
                    values[cached + within * size + i] = own[(number + kv_heads) * size + i]


@inline
def _norm(head: Floats, size: int, weight: Stored, eps: float) -> None:
    gain = inverse_rms(head, size, eps)
    for i in range(size):
        head[i] *= gain * weight[i]


@inline
def _rotate(head: Floats, angles: Floats, pairs: int) -> None:
    """RoPE turns the first 2 * pairs elements, each of the first half with its match in the second."""
    for i in range(pairs):
        cos = angles[i]
        sin = angles[pairs + i]
        first = head[i]
        second = head[pairs + i]
        head[i] = first * cos - second * sin
        head[pairs + i] = second * cos + first * sin


@inline
def attend(
    job: int, jobs: int, queries: Floats, out: Floats, keys: Stored, values: Stored, tokens: int,
    items: Ints, blocks: Ints, row_blocks: int, heads: int, kv_heads: int, size: int, window: int, cap: float,
) -> None:  # fmt: skip
    """A job has one KV head of one item: (first token, token count, position of the first token, row).

    `out` is (tokens, heads, size).
    """
    item = items + 4 * (job // kv_heads)
    kv_head = job % kv_heads
    first = item[0]
    count = item[1]
    position = item[2]
    row = item[3]
    group = heads // kv_heads
    rows = count * group
    own_queries = queries + (kv_head * tokens + first) * group * size
    head_start = kv_head * BLOCK_TOKENS * size
    block_stride = kv_heads * BLOCK_TOKENS * size

    # For each query, over the keys so far: the top score, the sum of the weights, and the weighted sum of the values.
    padded = ceil_div(size, PANEL) * PANEL
    # Vectors of values end with the head, so that they never pass the cache's end: the keys always lie before them.
    spare = padded - size
    tops = stack_floats(rows)
    totals = stack_floats(rows)
    sums = stack_floats(rows * padded)
    scores = stack_floats(ROWS * CHUNK)
    for query in range(rows):
        tops[query] = LOWEST
        totals[query] = 0
    for i in range(rows * padded):
        sums[i] = 0

    begin = max(0, position + 1 - window) // BLOCK_TOKENS * BLOCK_TOKENS if window else 0
    tiles = count_tiles(rows)
    for chunk in range(begin, position + count, CHUNK):
        table = blocks + (row * row_blocks + chunk // BLOCK_TOKENS)
        own_keys = (keys + head_start, table, block_stride, size)
        own_values = (values + (head_start - spare), table, block_stride, size)
        for tile in range(tiles):
            start, stop = share(tile, tiles, rows)
            length = min(CHUNK, position + (stop - 1) // group + 1 - chunk)  # what the tile's last query sees
            if length <= 0:
                continue
            arguments = (own_queries + start * size, own_keys, values + head_start, length, scores)
            with_tile(_score, stop - start, ROWS, BLOCK_TOKENS, arguments)
            for query in range(start, stop):
                end = position + query // group + 1 - chunk
                seen = (end - window if window else 0, end)
                state = (tops + query, totals + query, sums + query * padded, padded)
                _update_softmax(scores + (query - start) * CHUNK, length, seen, cap, state)
            with_tile(
                _add_values, stop - start, ROWS, PANEL, (scores, own_values, length, sums + start * padded, padded)
            )

    for query in range(rows):
        result = out + ((first + query // group) * heads + kv_head * group + query % group) * size
        for i in range(size):
            result[i] = sums[query * padded + spare + i] / totals[query]


@inline
def _score(zeros: Tile, queries: Floats, cache: Cache, values: Stored, length: int, scores: Floats) -> None:
    """scores = queries @ keys.T, in whole blocks. Meanwhile it fetches their values and the next block's keys."""
    keys, table, block_stride, size = cache
    count = ceil_div(length, BLOCK_TOKENS)
    for index in range(count):
        block = table[index] * block_stride
        following = table[min(index + 1, count - 1)] * block_stride
        sums = zeros
        for i in range(size):
            prefetch(keys + (following + i * BLOCK_TOKENS))
            prefetch(values + (block + i * BLOCK_TOKENS))
            sums = add_outer(sums, queries + i, size, load(keys + (block + i * BLOCK_TOKENS), BLOCK_TOKENS))
        for query in range(len(sums)):
            store(scores + (query * CHUNK + index * BLOCK_TOKENS), sums[query])


@inline
def _update_softmax(
    scores: Floats, length: int, seen: tuple[int, int], cap: float, state: tuple[Floats, Floats, Floats, int]
) -> None:
    """Turns one query's scores into weights, and scales its earlier sums down if there is a new top score."""
    top, weight_total, sums, padded = state
    tops = splat(top[0], BLOCK_TOKENS)
    for at in range(0, length, BLOCK_TOKENS):
        block = load(scores + at, BLOCK_TOKENS)
        if cap:
            block = _soft_cap(block, cap)
        # Replaced rather than added to: past the row's end, a block may hold an earlier request's NaN.
        block = keep_lanes(block, seen[0] - at, seen[1] - at, -math.inf)
        store(scores + at, block)
        tops = maximum(block, tops)
    new_top = largest(tops)
    weights = splat(0, BLOCK_TOKENS)
    for at in range(0, length, BLOCK_TOKENS):
        block = exp(load(scores + at, BLOCK_TOKENS) - new_top)
        store(scores + at, block)
        weights = weights + block
    fade = total(exp(splat(top[0] - new_top, 1)))
    top[0] = new_top
    weight_total[0] = weight_total[0] * fade + total(weights)
    for at in range(0, padded, PANEL):
        store(sums + at, load(sums + at, PANEL) * fade)


@inline
def _soft_cap(scores: Vector, cap: float) -> Vector:
    """cap * tanh(scores / cap), where tanh(x) is 2 * sigmoid(2x) - 1."""
    return times_sigmoid(splat(2 * cap, BLOCK_TOKENS), scores * (np.float32(2) / cap)) - cap


@inline
def _add_values(zeros: Tile, weights: Floats, cache: Cache, length: int, sums: Floats, padded: int) -> None:
    """sums += weights @ values. Spare lanes read whatever lies before the head, and their sums are never used."""
    values, table, block_stride, size = cache
    for column in range(0, size, PANEL):
        added = zeros
        for index in range(ceil_div(length, BLOCK_TOKENS)):
            block = values + (table[index] * block_stride + column)
            first = index * BLOCK_TOKENS
            for within in range(min(BLOCK_TOKENS, length - first)):
                added = add_outer(added, weights + (first + within), CHUNK, load(block + within * size, PANEL))
        for query in range(len(added)):
            own = sums + (query * padded + column)
            store(own, load(own, PANEL) + added[query])
