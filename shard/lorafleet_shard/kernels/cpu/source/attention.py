"""RoPE, the write to the KV cache, and paged attention, for prefill and decode alike.

The layouts suit the micro-kernels. A group is the query heads that share a KV head, as in grouped-query attention.

    key_cache    (blocks, kv_heads, head_size, BLOCK_TOKENS): transposed, so that a vector spans a block's positions
    value_cache  (blocks, kv_heads, BLOCK_TOKENS, head_size)
    queries      (kv_heads, tokens, group, head_size): those that read the same keys are the rows of one matrix
"""

import math
from typing import NamedTuple

import numpy as np

from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels.cpu.source.jit import ceil_div, inline, split_evenly
from lorafleet_shard.kernels.cpu.source.pointers import Floats, Ints, Stored, is_given, prefetch, stack_floats
from lorafleet_shard.kernels.cpu.source.pointwise import inverse_rms
from lorafleet_shard.kernels.cpu.source.tiles import PANEL, ROWS, Tile, add_outer, count_tiles, with_tile
from lorafleet_shard.kernels.cpu.source.vectors import (
    Vector,
    exp,
    keep_lanes,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
    times_sigmoid,
)

CHUNK_KEYS = 256  # how many keys are scored between two updates of the online softmax
# The running maximum starts here. With -inf, a query that has seen only masked keys would get -inf - -inf = NaN.
LOWEST_SCORE = -3e38


class PagedChunk(NamedTuple):
    """Where a chunk of one sequence's keys or values lies, for one KV head."""

    cache: Stored  # that head's part of block 0
    block_ids: Ints  # the sequence's row of the block table, from the chunk's first block on
    block_stride: int  # the elements from one block to the next
    head_size: int


class SoftmaxState(NamedTuple):
    """Pointers to what the online softmax keeps for one query, over the keys so far."""

    max_score: Floats
    exp_sum: Floats  # the sum of exp(score - max_score)
    accumulator: Floats  # (padded_size,): the sum of exp(score - max_score) * value
    padded_size: int


@inline
def rope_and_store(
    job: int, jobs: int, qkv: Floats, queries: Floats, key_cache: Stored, value_cache: Stored, tokens: int,
    positions: Ints, slot_mapping: Ints, heads: int, kv_heads: int, head_size: int, shares_kv: int,
    qk_norm: Stored, value_norm: int, eps: float, cos_sin_cache: Floats, rotary_pairs: int,
    scale: float, query_scales: Floats,
) -> None:  # fmt: skip
    """Applies RMSNorm and RoPE to queries and keys, and writes keys and values to the cache. A job has some tokens.

    qkv            (tokens, heads + 2 * kv_heads, head_size): the output of the fused projection
    queries        receives the queries, multiplied by `scale`, in the layout that `attend` reads
    positions      (tokens,): each token's position in its sequence
    slot_mapping   (tokens,): where each token goes in the cache, as block * BLOCK_TOKENS + its offset in the block
    shares_kv      set if `qkv` has only the queries, so that nothing is stored
    value_norm     set for an RMSNorm of the values, with no weight
    qk_norm        (2, head_size): the RMSNorm weights for queries and for keys, or null for no norm
    cos_sin_cache  (context, 2 * rotary_pairs): each position's cosines, then its sines; no pairs means no RoPE
    query_scales   (context,): a further factor on the queries at each position, or null
    """
    group = heads // kv_heads
    new_kv_heads = 0 if shares_kv else kv_heads
    vector = stack_floats(head_size)
    start, stop = split_evenly(job, jobs, tokens)
    for token in range(start, stop):
        token_qkv = qkv + token * (heads + 2 * new_kv_heads) * head_size
        cos_sin = cos_sin_cache + positions[token] * 2 * rotary_pairs
        query_scale = scale * query_scales[positions[token]] if is_given(query_scales) else scale
        block, block_offset = divmod(slot_mapping[token], BLOCK_TOKENS)
        for head in range(heads + new_kv_heads):  # the query heads, then the key heads
            is_query = head < heads
            for i in range(head_size):
                vector[i] = token_qkv[head * head_size + i]
            if is_given(qk_norm):
                _rms_norm(vector, head_size, qk_norm if is_query else qk_norm + head_size, eps)
            _rope(vector, cos_sin, rotary_pairs)
            if is_query:
                query_row = (head // group * tokens + token) * group + head % group
                query = queries + query_row * head_size
                for i in range(head_size):
                    query[i] = vector[i] * query_scale
            else:
                head_start = (block * kv_heads + head - heads) * BLOCK_TOKENS * head_size
                for i in range(head_size):
                    key_cache[head_start + i * BLOCK_TOKENS + block_offset] = vector[i]
                value = token_qkv + (head + kv_heads) * head_size
                factor = inverse_rms(value, head_size, eps) if value_norm else np.float32(1)
                for i in range(head_size):
                    value_cache[head_start + block_offset * head_size + i] = value[i] * factor


@inline
def _rms_norm(vector: Floats, size: int, weight: Stored, eps: float) -> None:
    """RMSNorm of one head, in place."""
    factor = inverse_rms(vector, size, eps)
    for i in range(size):
        vector[i] *= factor * weight[i]


@inline
def _rope(vector: Floats, cos_sin: Floats, pairs: int) -> None:
    """RoPE in place, in the GPT-NeoX style: element i rotates with i + pairs. Those past 2 * pairs do not change."""
    for i in range(pairs):
        cos = cos_sin[i]
        sin = cos_sin[pairs + i]
        first = vector[i]
        second = vector[pairs + i]
        vector[i] = first * cos - second * sin
        vector[pairs + i] = second * cos + first * sin


@inline
def attend(
    job: int, jobs: int, queries: Floats, out: Floats, key_cache: Stored, value_cache: Stored, tokens: int,
    items: Ints, block_table: Ints, max_blocks: int, heads: int, kv_heads: int, head_size: int,
    window: int, soft_cap: float, sinks: Floats,
) -> None:  # fmt: skip
    """Causal paged attention with an online softmax, as in FlashAttention. A job has one KV head of one work item.

    It goes through the keys a chunk at a time. For each tile of queries, it computes Q @ K.T, updates the softmax, and
    adds P @ V to the accumulators. So the scores of a whole context never exist at once.

    queries      from `rope_and_store`, already scaled
    out          (tokens, heads, head_size)
    items        (work items, 4). Each is some consecutive tokens of one sequence: the first one's index in the batch,
                 how many they are, the first one's position, and the sequence's row of `block_table`
    block_table  (sequences, max_blocks): each sequence's blocks of the cache, in order
    window       the sliding window in tokens, or 0 for none
    soft_cap     the bound on the scores, as in Gemma 2, or 0 for none
    sinks        (heads,): a score that joins the softmax but has no value, as in gpt-oss; or null
    """
    item = items + 4 * (job // kv_heads)
    kv_head = job % kv_heads
    first_token = item[0]
    token_count = item[1]
    first_position = item[2]
    sequence = item[3]
    group = heads // kv_heads
    query_count = token_count * group  # query q belongs to the item's token q // group
    item_queries = queries + (kv_head * tokens + first_token) * group * head_size
    head_start = kv_head * BLOCK_TOKENS * head_size
    block_stride = kv_heads * BLOCK_TOKENS * head_size

    # Values are loaded as whole vectors, so a head is padded to a multiple of PANEL. The padding comes before the head,
    # since after it a load could pass the end of the cache. Before the first value lie the keys, in the same tensor.
    padded_size = ceil_div(head_size, PANEL) * PANEL
    padding = padded_size - head_size
    max_scores = stack_floats(query_count)
    exp_sums = stack_floats(query_count)
    accumulators = stack_floats(query_count * padded_size)
    scores = stack_floats(ROWS * CHUNK_KEYS)  # of one tile of queries, for one chunk
    for query in range(query_count):
        max_scores[query] = LOWEST_SCORE
        exp_sums[query] = 0
        if is_given(sinks):  # the softmax starts as if it had seen that one score
            max_scores[query] = sinks[kv_head * group + query % group]
            exp_sums[query] = 1
    for i in range(query_count * padded_size):
        accumulators[i] = 0

    # Blocks that lie wholly before the first query's window are skipped.
    first_key = max(0, first_position + 1 - window) // BLOCK_TOKENS * BLOCK_TOKENS if window else 0
    tiles = count_tiles(query_count)
    for chunk_start in range(first_key, first_position + token_count, CHUNK_KEYS):
        block_ids = block_table + (sequence * max_blocks + chunk_start // BLOCK_TOKENS)
        keys = PagedChunk(key_cache + head_start, block_ids, block_stride, head_size)
        values = PagedChunk(value_cache + (head_start - padding), block_ids, block_stride, head_size)
        for tile in range(tiles):
            start, stop = split_evenly(tile, tiles, query_count)
            last_position = first_position + (stop - 1) // group
            key_count = min(CHUNK_KEYS, last_position + 1 - chunk_start)  # those that the tile's last query sees
            if key_count <= 0:
                continue
            key_arguments = (item_queries + start * head_size, keys, value_cache + head_start, key_count, scores)
            with_tile(_score_keys, stop - start, ROWS, BLOCK_TOKENS, key_arguments)
            for query in range(start, stop):
                visible_stop = first_position + query // group + 1 - chunk_start
                visible_start = visible_stop - window if window else 0
                state = SoftmaxState(
                    max_score=max_scores + query,
                    exp_sum=exp_sums + query,
                    accumulator=accumulators + query * padded_size,
                    padded_size=padded_size,
                )
                query_scores = scores + (query - start) * CHUNK_KEYS
                update_softmax(query_scores, key_count, visible_start, visible_stop, soft_cap, state)
            height = stop - start
            value_arguments = (scores, values, key_count, accumulators + start * padded_size, padded_size)
            with_tile(_accumulate_values, height, ROWS, PANEL, value_arguments)

    for query in range(query_count):
        token = first_token + query // group
        result = out + (token * heads + kv_head * group + query % group) * head_size
        for i in range(head_size):
            result[i] = accumulators[query * padded_size + padding + i] / exp_sums[query]


@inline
def _score_keys(zeros: Tile, queries: Floats, keys: PagedChunk, values: Stored, key_count: int, scores: Floats) -> None:
    """The micro-kernel for Q @ K.T: scores (rows, CHUNK_KEYS) = queries (rows, head_size) @ keys.T, in whole blocks.

    While it works on a block, it prefetches that block's `values` and the next block's keys.
    """
    cache, block_ids, block_stride, head_size = keys
    block_count = ceil_div(key_count, BLOCK_TOKENS)
    for index in range(block_count):
        block_start = block_ids[index] * block_stride
        next_block_start = block_ids[min(index + 1, block_count - 1)] * block_stride
        sums = zeros
        for i in range(head_size):
            prefetch(cache + (next_block_start + i * BLOCK_TOKENS))
            prefetch(values + (block_start + i * BLOCK_TOKENS))
            sums = add_outer(sums, queries + i, head_size, load(cache + (block_start + i * BLOCK_TOKENS), BLOCK_TOKENS))
        for query in range(len(sums)):
            store(scores + (query * CHUNK_KEYS + index * BLOCK_TOKENS), sums[query])


@inline
def update_softmax(
    scores: Floats, key_count: int, visible_start: int, visible_stop: int, soft_cap: float, state: SoftmaxState
) -> None:
    """One step of the online softmax, for one query and one chunk.

    It masks the keys outside the visible range, and replaces each score by exp(score - the new running maximum). Then
    it rescales what the state has summed so far, from the old maximum to the new.
    """
    max_score, exp_sum, accumulator, padded_size = state
    maxima = splat(max_score[0], BLOCK_TOKENS)
    for key in range(0, key_count, BLOCK_TOKENS):
        block = load(scores + key, BLOCK_TOKENS)
        if soft_cap:
            block = _soft_cap(block, soft_cap)
        # The mask replaces a score, and is not added to it: a block's unused slots may hold an earlier request's NaN.
        block = keep_lanes(block, visible_start - key, visible_stop - key, -math.inf)
        store(scores + key, block)
        maxima = maximum(block, maxima)
    new_max = reduce_max(maxima)
    sums = splat(0, BLOCK_TOKENS)
    for key in range(0, key_count, BLOCK_TOKENS):
        block = exp(load(scores + key, BLOCK_TOKENS) - new_max)
        store(scores + key, block)
        sums = sums + block
    rescale = reduce_sum(exp(splat(max_score[0] - new_max, 1)))  # `exp` of a scalar, as a vector of one lane
    max_score[0] = new_max
    exp_sum[0] = exp_sum[0] * rescale + reduce_sum(sums)
    for column in range(0, padded_size, PANEL):
        store(accumulator + column, load(accumulator + column, PANEL) * rescale)


@inline
def _soft_cap(scores: Vector, cap: float) -> Vector:
    """cap * tanh(scores / cap), where tanh(x) is 2 * sigmoid(2x) - 1."""
    return times_sigmoid(splat(2 * cap, BLOCK_TOKENS), scores * (np.float32(2) / cap)) - cap


@inline
def _accumulate_values(
    zeros: Tile, weights: Floats, values: PagedChunk, key_count: int, accumulators: Floats, padded_size: int
) -> None:
    """The micro-kernel for P @ V: accumulators (rows, padded_size) += weights (rows, CHUNK_KEYS) @ values.

    The lanes of the padding read whatever lies before the head, and their sums are never used.
    """
    cache, block_ids, block_stride, head_size = values
    for column in range(0, head_size, PANEL):
        sums = zeros
        for index in range(ceil_div(key_count, BLOCK_TOKENS)):
            block = cache + (block_ids[index] * block_stride + column)
            first_key = index * BLOCK_TOKENS
            for offset in range(min(BLOCK_TOKENS, key_count - first_key)):
                key_weights = weights + (first_key + offset)
                sums = add_outer(sums, key_weights, CHUNK_KEYS, load(block + offset * head_size, PANEL))
        for query in range(len(sums)):
            accumulator = accumulators + (query * padded_size + column)
            store(accumulator, load(accumulator, PANEL) + sums[query])
