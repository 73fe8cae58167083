"""Latent attention with kv_b_proj folded into the queries and the results; `models.latent_attention` explains it.

The base model's part of each fold is a batched GEMM of PyTorch's. The kernels here do the rest. They share these
arguments, besides those that `lora` describes:

cache:         (KV slots, LATENT + ROPE): each token's latent, then its RoPE key
folded:        (tokens, HEADS, LATENT + ROPE): the queries, in the same form
contents:      (tokens, HEADS, KEY): the queries' parts that have no RoPE, before the fold
attended:      (tokens, HEADS, LATENT): the results of attention, before the fold
module:        kv_b_proj's id in the pool's tables. Its outputs are (HEADS, KEY + VALUE)
affine_table:  (LoRA slots, AFFINES), the first line of each gain plus 1, or 0 for none
"""

import triton
import triton.language as tl

from lorafleet_shard.kernels.triton.attention import (
    ITEM_FIRST_PARTIAL,
    ITEM_FIRST_TOKEN,
    ITEM_NUM_SPLITS,
    ITEM_NUM_TOKENS,
    ITEM_POSITION,
    ITEM_ROW,
    ITEM_SPLIT,
    ITEM_WORDS,
    LOG2_E,
    TAIL,
    TAIL_EXP_SUM,
    TAIL_MAX_SCORE,
    head_mask,
    key_range,
)
from lorafleet_shard.kernels.triton.lora import (
    MODULE_FIRST_A_TILE,
    MODULE_FIRST_B_TILE,
    MODULE_RANK_BLOCKS,
    MODULE_WORDS,
    RANK,
    load_span,
    load_tile,
)
from lorafleet_shard.kernels.triton.pointwise import load_with_delta


@triton.jit
def _load_affine(
    pool: tl.tensor, pages: tl.tensor, first_line: tl.tensor, outputs: tl.tensor, mask: tl.tensor,
    WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """These outputs' elements of the gain or the shift that starts at this line of an adapter, in float32."""
    PAGE_LINES: tl.constexpr = PAGE_TILES * RANK
    lines = first_line + outputs // WIDTH
    page = tl.load(pages + lines // PAGE_LINES, mask, 0).to(tl.int64)
    return tl.load(pool + (page * PAGE_LINES + lines % PAGE_LINES) * WIDTH + outputs % WIDTH, mask, 0.0).to(tl.float32)


@triton.jit
def _load_b_rows(
    pool: tl.tensor, pages: tl.tensor, first_tile: tl.tensor, outputs: tl.tensor, mask: tl.tensor,
    WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(outputs, RANK): these rows of the rank block of B that starts at this tile. A head's rows may span tiles."""
    tiles = first_tile + outputs // WIDTH
    page = tl.load(pages + tiles // PAGE_TILES, mask, 0).to(tl.int64)
    starts = ((page * PAGE_TILES + tiles % PAGE_TILES) * WIDTH + outputs % WIDTH) * RANK
    return tl.load(pool + starts[:, None] + tl.arange(0, RANK)[None, :], mask[:, None], 0.0)


@triton.jit
def _rope(
    y: tl.tensor, delta: tl.tensor, start: tl.tensor, out: tl.tensor, cos_sin: tl.tensor,
    ROPE: tl.constexpr, PADDED_ROPE: tl.constexpr, INTERLEAVE: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates the elements of y + delta from `start` on. `out` gets the first of every pair, and then the second."""
    PAIRS: tl.constexpr = ROPE // 2
    pairs = tl.arange(0, PADDED_ROPE // 2)
    mask = pairs < PAIRS
    first = load_with_delta(y, delta, start + (2 * pairs if INTERLEAVE else pairs), mask)
    second = load_with_delta(y, delta, start + (2 * pairs + 1 if INTERLEAVE else PAIRS + pairs), mask)
    cos = tl.load(cos_sin + pairs, mask, 0.0)
    sin = tl.load(cos_sin + PAIRS + pairs, mask, 0.0)
    tl.store(out + pairs, (first * cos - second * sin).to(out.dtype.element_ty), mask)
    tl.store(out + PAIRS + pairs, (second * cos + first * sin).to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["module", "page_table_stride"])
def rope_and_store_latents(
    queries: tl.tensor, query_delta: tl.tensor, latents: tl.tensor, rope_keys: tl.tensor, rope_key_delta: tl.tensor,
    contents: tl.tensor, folded: tl.tensor, cache: tl.tensor, cos_sin_cache: tl.tensor,
    positions: tl.tensor, slot_mapping: tl.tensor, lora_slots: tl.tensor,
    module: int, pool: tl.tensor, page_table: tl.tensor, affine_table: tl.tensor, page_table_stride: int,
    HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr,
    PADDED_KEY: tl.constexpr, PADDED_LATENT: tl.constexpr, PADDED_ROPE: tl.constexpr, INTERLEAVE: tl.constexpr,
    AFFINES: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Applies RoPE, writes to the cache, and parts each query in two.

    The part with RoPE goes to `folded`. The other goes to `contents`, with any gain that the adapter has on the keys.
    A shift of the keys adds the same to all of a query's scores, and so changes nothing.

    Grid: (tokens, HEADS + 1). The last program of a token writes its row of the cache.

    queries:    (tokens, HEADS, KEY + ROPE)
    latents:    (tokens, LATENT)
    rope_keys:  (tokens, ROPE)
    """
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    cos_sin = cos_sin_cache + tl.load(positions + token) * ROPE
    if head == HEADS:
        cached = cache + tl.load(slot_mapping + token).to(tl.int64) * (LATENT + ROPE)
        dims = tl.arange(0, PADDED_LATENT)
        tl.store(cached + dims, tl.load(latents + token * LATENT + dims, dims < LATENT), dims < LATENT)
        _rope(rope_keys, rope_key_delta, token * ROPE, cached + LATENT, cos_sin, ROPE, PADDED_ROPE, INTERLEAVE)
    else:
        row = token * HEADS + head
        start = row * (KEY + ROPE)
        rotated = folded + row * (LATENT + ROPE) + LATENT
        _rope(queries, query_delta, start + KEY, rotated, cos_sin, ROPE, PADDED_ROPE, INTERLEAVE)
        columns = tl.arange(0, PADDED_KEY)
        mask = columns < KEY
        content = load_with_delta(queries, query_delta, start + columns, mask)
        lora_slot = tl.load(lora_slots + token)
        gain_line = tl.load(affine_table + lora_slot * AFFINES + module) - 1
        if gain_line >= 0:
            pages = page_table + lora_slot * page_table_stride
            outputs = head * (KEY + VALUE) + columns
            content += content * _load_affine(pool, pages, gain_line, outputs, mask, WIDTH, PAGE_TILES)
        tl.store(contents + row * KEY + columns, content.to(contents.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["module", "page_table_stride"])
def fold_key_lora(
    contents: tl.tensor, folded: tl.tensor, module: int, spans: tl.tensor,
    pool: tl.tensor, page_table: tl.tensor, module_table: tl.tensor, page_table_stride: int,
    HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr,
    TILE: tl.constexpr, KEY_TILE: tl.constexpr,
    ROWS: tl.constexpr, MODULES: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """folded[token, head, :LATENT] += contents[token, head] @ B @ A, with the head's key rows of each token's own B.

    Grid: (HEADS, tiles of TILE columns of the latent, lanes).

    TILE:      divides WIDTH
    KEY_TILE:  the rows of B that it takes at a time
    """
    A_TILES: tl.constexpr = (LATENT + WIDTH - 1) // WIDTH
    B_TILES: tl.constexpr = (HEADS * (KEY + VALUE) + WIDTH - 1) // WIDTH
    head = tl.program_id(0)
    column_tile = tl.program_id(1) * TILE // WIDTH
    first_in_tile = tl.program_id(1) * TILE % WIDTH
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    for span in range(tl.program_id(2), tl.load(spans), tl.num_programs(2)):
        tokens, token_mask, lora_slot = load_span(spans, span, ROWS)
        entry = module_table + (lora_slot * MODULES + module) * MODULE_WORDS
        rank_blocks = tl.load(entry + MODULE_RANK_BLOCKS)
        if rank_blocks > 0:
            pages = page_table + lora_slot * page_table_stride
            rows = tokens * HEADS + head
            folded_ptrs = folded + rows * (LATENT + ROPE) + columns
            mask = token_mask & (columns < LATENT)
            acc = tl.load(folded_ptrs, mask, 0.0).to(tl.float32)
            for rank_block in range(rank_blocks):
                b_tile = tl.load(entry + MODULE_FIRST_B_TILE) + rank_block * B_TILES
                low_rank = tl.zeros((ROWS, RANK), tl.float32)
                for first in range(0, KEY, KEY_TILE):
                    dims = first + tl.arange(0, KEY_TILE)
                    x = tl.load(contents + rows * KEY + dims[None, :], token_mask & (dims[None, :] < KEY), 0.0)
                    b = _load_b_rows(pool, pages, b_tile, head * (KEY + VALUE) + dims, dims < KEY, WIDTH, PAGE_TILES)
                    low_rank = tl.dot(x, b, low_rank, input_precision="ieee")
                a_tile = tl.load(entry + MODULE_FIRST_A_TILE) + rank_block * A_TILES + column_tile
                page = tl.load(pages + a_tile // PAGE_TILES).to(tl.int64)
                a_rows = ((page * PAGE_TILES + a_tile % PAGE_TILES) * RANK + tl.arange(0, RANK)[:, None]) * WIDTH
                a = tl.load(pool + a_rows + first_in_tile + tl.arange(0, TILE)[None, :])
                acc = tl.dot(low_rank.to(a.dtype), a, acc, input_precision="ieee")
            tl.store(folded_ptrs, acc.to(folded.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["module", "page_table_stride"])
def fold_value_lora(
    attended: tl.tensor, out: tl.tensor, module: int, spans: tl.tensor,
    pool: tl.tensor, page_table: tl.tensor, module_table: tl.tensor, page_table_stride: int, affine_table: tl.tensor,
    HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, LATENT: tl.constexpr, TILE: tl.constexpr,
    ROWS: tl.constexpr, MODULES: tl.constexpr, AFFINES: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """out[token, head] += attended[token, head] @ A.T @ B.T, with the head's value rows of each token's own B.

    Any gain and shift of the adapter follow.

    Grid: (HEADS, tiles of TILE columns of the values, lanes).

    out:  (tokens, HEADS, VALUE)
    """
    A_TILES: tl.constexpr = (LATENT + WIDTH - 1) // WIDTH
    B_TILES: tl.constexpr = (HEADS * (KEY + VALUE) + WIDTH - 1) // WIDTH
    head = tl.program_id(0)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    column_mask = columns < VALUE
    outputs = head * (KEY + VALUE) + KEY + columns
    for span in range(tl.program_id(2), tl.load(spans), tl.num_programs(2)):
        tokens, token_mask, lora_slot = load_span(spans, span, ROWS)
        entry = module_table + (lora_slot * MODULES + module) * MODULE_WORDS
        pages = page_table + lora_slot * page_table_stride
        rows = tokens * HEADS + head
        out_ptrs = out + rows * VALUE + columns[None, :]
        mask = token_mask & column_mask[None, :]
        acc = tl.load(out_ptrs, mask, 0.0).to(tl.float32)
        for rank_block in range(tl.load(entry + MODULE_RANK_BLOCKS)):
            a_tile = tl.load(entry + MODULE_FIRST_A_TILE) + rank_block * A_TILES
            low_rank = tl.zeros((ROWS, RANK), tl.float32)
            for column_tile in range(A_TILES):
                dims = column_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
                x = tl.load(attended + rows * LATENT + dims, token_mask & (dims < LATENT), 0.0)
                a = load_tile(pool, pages, a_tile + column_tile, RANK, WIDTH, PAGE_TILES)
                low_rank = tl.dot(x, tl.trans(a), low_rank, input_precision="ieee")
            b_tile = tl.load(entry + MODULE_FIRST_B_TILE) + rank_block * B_TILES
            b = _load_b_rows(pool, pages, b_tile, outputs, column_mask, WIDTH, PAGE_TILES)
            acc = tl.dot(low_rank.to(b.dtype), tl.trans(b), acc, input_precision="ieee")
        gain_line = tl.load(affine_table + lora_slot * AFFINES + module) - 1
        if gain_line >= 0:
            gain = _load_affine(pool, pages, gain_line, outputs, column_mask, WIDTH, PAGE_TILES)
            shift = _load_affine(pool, pages, gain_line + B_TILES, outputs, column_mask, WIDTH, PAGE_TILES)
            acc += acc * gain[None, :] + shift[None, :]
        tl.store(out_ptrs, acc.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["block_table_stride"])
def attend_latents(
    folded: tl.tensor, attended: tl.tensor, cache: tl.tensor, partials: tl.tensor, work_items: tl.tensor,
    block_table: tl.tensor, block_table_stride: int, softmax_scale: float,
    HEADS: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr,
    PADDED_LATENT: tl.constexpr, PADDED_ROPE: tl.constexpr, BLOCK_SIZE: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """As `attention.attend`, where all heads have the same keys, and the latents in those keys are the values too.

    So a tile of N latents is loaded once and used twice. A program has M of its item's tokens times the heads.

    Grid: (programs for an item, work items).

    partials:  (partial results, HEADS, PADDED_LATENT + TAIL) float32, for `attention.merge`
    """
    item = work_items + ITEM_WORDS * tl.program_id(1)
    num_rows = tl.load(item + ITEM_NUM_TOKENS) * HEADS
    if tl.program_id(0) * M >= num_rows:
        return
    sequence_blocks = block_table + tl.load(item + ITEM_ROW) * block_table_stride
    row_in_item = tl.program_id(0) * M + tl.arange(0, M)
    q_mask = row_in_item < num_rows
    q_positions = (tl.load(item + ITEM_POSITION) + row_in_item // HEADS)[:, None]
    q_rows = tl.load(item + ITEM_FIRST_TOKEN).to(tl.int64) * HEADS + row_in_item
    q_ptrs = folded + q_rows[:, None] * (LATENT + ROPE)
    dims = tl.arange(0, PADDED_LATENT)[None, :]
    rope_dims = LATENT + tl.arange(0, PADDED_ROPE)[None, :]
    query = tl.load(q_ptrs + dims, head_mask(q_mask, LATENT, PADDED_LATENT), 0.0)
    rope_query = tl.load(q_ptrs + rope_dims, head_mask(q_mask, ROPE, PADDED_ROPE), 0.0)
    begin, end = key_range(item, 0, N)

    max_score = tl.full((M,), -1e30, tl.float32)
    exp_sum = tl.full((M,), 0.0, tl.float32)
    acc = tl.full((M, PADDED_LATENT), 0.0, tl.float32)
    for tile_begin in range(begin, end, N):
        kv_positions = tile_begin + tl.arange(0, N)
        kv_mask = kv_positions < end
        blocks = tl.load(sequence_blocks + kv_positions // BLOCK_SIZE, kv_mask, 0).to(tl.int64)
        kv_ptrs = cache + (blocks * BLOCK_SIZE + kv_positions % BLOCK_SIZE)[:, None] * (LATENT + ROPE)
        latents = tl.load(kv_ptrs + dims, head_mask(kv_mask, LATENT, PADDED_LATENT), 0.0)
        rope_keys = tl.load(kv_ptrs + rope_dims, head_mask(kv_mask, ROPE, PADDED_ROPE), 0.0)
        scores = tl.dot(rope_query, tl.trans(rope_keys), input_precision="ieee")  # (M, N)
        scores = tl.dot(query, tl.trans(latents), scores, input_precision="ieee") * (softmax_scale * LOG2_E)
        scores = tl.where(kv_positions[None, :] <= q_positions, scores, float("-inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max_score[:, None])
        rescale = tl.exp2(max_score - new_max_score)
        acc = tl.dot(weights.to(latents.dtype), latents, acc * rescale[:, None], input_precision="ieee")
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        max_score = new_max_score

    # Volatile loads make the compiler work these out again, where it would hold them in registers through the loop.
    q_rows = tl.load(item + ITEM_FIRST_TOKEN, volatile=True).to(tl.int64) * HEADS + row_in_item
    q_mask = row_in_item < tl.load(item + ITEM_NUM_TOKENS, volatile=True) * HEADS
    num_splits = tl.load(item + ITEM_NUM_SPLITS)
    if num_splits == 1:
        output = (acc / tl.where(q_mask, exp_sum, 1.0)[:, None]).to(attended.dtype.element_ty)
        tl.store(attended + q_rows[:, None] * LATENT + dims, output, head_mask(q_mask, LATENT, PADDED_LATENT))
    else:
        partial = tl.load(item + ITEM_FIRST_PARTIAL) + row_in_item // HEADS * num_splits + tl.load(item + ITEM_SPLIT)
        partial_ptrs = partials + (partial * HEADS + row_in_item % HEADS) * (PADDED_LATENT + TAIL)
        tl.store(partial_ptrs[:, None] + dims, acc, q_mask[:, None])
        tl.store(partial_ptrs + PADDED_LATENT + TAIL_MAX_SCORE, max_score, q_mask)
        tl.store(partial_ptrs + PADDED_LATENT + TAIL_EXP_SUM, exp_sum, q_mask)
