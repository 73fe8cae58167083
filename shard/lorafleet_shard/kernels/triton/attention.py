"""Paged attention for prefill and decode alike, with long sequences split along their keys (flash-decoding split-KV).

`attention_plan` cuts a step into work items. An item is a tile of consecutive query tokens of one sequence, with one
split of the keys that they can see. `attend` computes the items, and `merge` joins the splits of each token.

Triton's tiles have sides that are powers of two, so a head of HEAD_DIM elements is held in PADDED_HEAD_DIM.
"""

import triton
import triton.language as tl

from lorafleet_shard.config.scratch.triton import PARTIAL_TAIL
from lorafleet_shard.config.sizes import BLOCK_TOKENS

LOG2_E = tl.constexpr(1.4426950408889634)
MAX_SPLITS = tl.constexpr(64)  # `merge` holds all of a head's partial results in registers
WINDOW_ALIGNMENT = tl.constexpr(BLOCK_TOKENS)

# The int32 fields of a work item.
ITEM_FIRST_TOKEN = tl.constexpr(0)  # the first query token's index in the batch
ITEM_NUM_TOKENS = tl.constexpr(1)  # 0 marks an item that is only padding
ITEM_POSITION = tl.constexpr(2)  # the first query token's position in its sequence
ITEM_ROW = tl.constexpr(3)  # the sequence's row of the block table
ITEM_NUM_SPLITS = tl.constexpr(4)
ITEM_FIRST_PARTIAL = tl.constexpr(5)  # the item's token t writes partial result first_partial + t * num_splits + split
ITEM_SPLIT = tl.constexpr(6)
ITEM_WORDS = tl.constexpr(7)

# The int32 fields of an entry in the merge list, which has one for each token whose keys were split.
MERGE_TOKEN = tl.constexpr(0)
MERGE_NUM_SPLITS = tl.constexpr(1)
MERGE_FIRST_PARTIAL = tl.constexpr(2)
MERGE_WORDS = tl.constexpr(3)

# A partial result is one head's unnormalised output over one split, followed by a tail with its softmax statistics.
TAIL_MAX_SCORE = tl.constexpr(0)
TAIL_EXP_SUM = tl.constexpr(1)
TAIL = tl.constexpr(PARTIAL_TAIL)


@triton.jit
def head_mask(row_mask: tl.tensor, HEAD_DIM: tl.constexpr, PADDED_HEAD_DIM: tl.constexpr) -> tl.tensor:
    """Widens a (rows,) mask to a tile of one head for each row, leaving out the head's padding if it has any."""
    mask = row_mask[:, None]
    if HEAD_DIM != PADDED_HEAD_DIM:
        mask = mask & (tl.arange(0, PADDED_HEAD_DIM)[None, :] < HEAD_DIM)
    return mask


@triton.jit
def key_range(item: tl.tensor, WINDOW: tl.constexpr, N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The key positions [begin, end) of an item: an even share, in whole tiles of N, of all that its tokens can see."""
    position = tl.load(item + ITEM_POSITION)
    num_splits = tl.load(item + ITEM_NUM_SPLITS)
    split = tl.load(item + ITEM_SPLIT)
    # A block that the window has left may belong to another sequence by now, and a weight of 0 would not hide its NaN.
    visible_begin = tl.maximum(position + 1 - WINDOW, 0) // WINDOW_ALIGNMENT * WINDOW_ALIGNMENT if WINDOW > 0 else 0
    visible_end = position + tl.load(item + ITEM_NUM_TOKENS)
    num_tiles = (visible_end - visible_begin + N - 1) // N
    begin = visible_begin + num_tiles * split // num_splits * N
    end = visible_begin + num_tiles * (split + 1) // num_splits * N
    return begin, tl.minimum(end, visible_end)


@triton.jit(do_not_specialize=["block_table_stride"])
def attend(
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, partials: tl.tensor, work_items: tl.tensor,
    block_table: tl.tensor, block_table_stride: int, softmax_scale: float, sinks: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, WINDOW: tl.constexpr, M: tl.constexpr, N: tl.constexpr, SOFT_CAP: tl.constexpr,
) -> None:  # fmt: skip
    """Causal attention over the paged KV cache, with an online softmax as in FlashAttention.

    The output overwrites `q`. An item that is one of several splits writes to `partials` instead, for `merge`.
    A program's M query rows are its item's tokens times the query heads that share one KV head (grouped-query
    attention), so that they all share each tile of N keys that it loads.

    Grid: (KV_HEADS, work items).

    q:                 (tokens, HEADS, HEAD_DIM)
    k_cache, v_cache:  (blocks * BLOCK_SIZE, KV_HEADS, HEAD_DIM), already holding this step's tokens
    partials:          (partial results, HEADS, PADDED_HEAD_DIM + TAIL) float32
    work_items:        (work items, ITEM_WORDS)
    block_table:       (rows, block_table_stride), the KV blocks of each sequence
    sinks:             (HEADS,) float32, a score that joins the softmax but has no value, as in gpt-oss; or None
    WINDOW:            the sliding window in tokens, or 0 for none
    SOFT_CAP:          the soft cap on scores, as in Gemma 2, or 0 for none
    """
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0)
    item = work_items + ITEM_WORDS * tl.program_id(1)
    first_token = tl.load(item + ITEM_FIRST_TOKEN)
    num_tokens = tl.load(item + ITEM_NUM_TOKENS)
    first_position = tl.load(item + ITEM_POSITION)
    if num_tokens == 0:
        return
    sequence_blocks = block_table + tl.load(item + ITEM_ROW) * block_table_stride
    token_in_item = tl.arange(0, M) // GROUP_SIZE
    head = kv_head * GROUP_SIZE + tl.arange(0, M) % GROUP_SIZE
    dims = tl.arange(0, PADDED_HEAD_DIM)[None, :]
    q_row = (first_token + token_in_item).to(tl.int64) * HEADS + head
    q_mask = token_in_item < num_tokens
    q_positions = (first_position + token_in_item)[:, None]
    query = tl.load(q + q_row[:, None] * HEAD_DIM + dims, head_mask(q_mask, HEAD_DIM, PADDED_HEAD_DIM), 0.0)
    begin, end = key_range(item, WINDOW, N)

    # The online softmax works in base 2. For each query row it carries the highest score so far, the sum of
    # exp2(score - max_score), and the sum of the values weighted by the same.
    max_score = tl.full((M,), -1e30, tl.float32)
    exp_sum = tl.full((M,), 0.0, tl.float32)
    if sinks is not None:  # the first split starts as if it had seen that one score
        is_first = tl.load(item + ITEM_SPLIT) == 0
        max_score = tl.where(is_first, tl.load(sinks + head) * LOG2_E, max_score)
        exp_sum = tl.where(is_first, 1.0, exp_sum)
    acc = tl.full((M, PADDED_HEAD_DIM), 0.0, tl.float32)
    for tile_begin in range(begin, end, N):
        kv_positions = tile_begin + tl.arange(0, N)
        blocks = tl.load(sequence_blocks + kv_positions // BLOCK_SIZE, kv_positions < end, 0).to(tl.int64)
        kv_slots = blocks * BLOCK_SIZE + kv_positions % BLOCK_SIZE
        kv_offsets = (kv_slots[:, None] * KV_HEADS + kv_head) * HEAD_DIM + dims
        kv_mask = head_mask(kv_positions < end, HEAD_DIM, PADDED_HEAD_DIM)
        keys = tl.load(k_cache + kv_offsets, kv_mask, 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")  # (M, N)
        if SOFT_CAP > 0:  # SOFT_CAP * tanh(score / SOFT_CAP), where tanh(u) is 2 * sigmoid(2u) - 1
            scores = (2 * tl.sigmoid(scores * (2 * softmax_scale / SOFT_CAP)) - 1) * (SOFT_CAP * LOG2_E)
        else:
            scores *= softmax_scale * LOG2_E
        visible = kv_positions[None, :] <= q_positions
        if WINDOW > 0:
            visible = visible & (kv_positions[None, :] > q_positions - WINDOW)
        scores = tl.where(visible, scores, float("-inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max_score[:, None])
        rescale = tl.exp2(max_score - new_max_score)
        values = tl.load(v_cache + kv_offsets, kv_mask, 0.0)
        acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        max_score = new_max_score

    # Volatile loads make the compiler work these out again, where it would hold them in registers through the loop.
    q_row = (tl.load(item + ITEM_FIRST_TOKEN, volatile=True) + token_in_item).to(tl.int64) * HEADS + head
    q_mask = token_in_item < tl.load(item + ITEM_NUM_TOKENS, volatile=True)
    num_splits = tl.load(item + ITEM_NUM_SPLITS)
    if num_splits == 1:
        output = acc / tl.where(q_mask, exp_sum, 1.0)[:, None]
        output_ptrs = q + q_row[:, None] * HEAD_DIM + dims
        tl.store(output_ptrs, output.to(q.dtype.element_ty), head_mask(q_mask, HEAD_DIM, PADDED_HEAD_DIM))
    else:
        partial = tl.load(item + ITEM_FIRST_PARTIAL) + token_in_item * num_splits + tl.load(item + ITEM_SPLIT)
        partial_ptrs = partials + (partial * HEADS + head) * (PADDED_HEAD_DIM + TAIL)
        tl.store(partial_ptrs[:, None] + dims, acc, q_mask[:, None])
        tl.store(partial_ptrs + PADDED_HEAD_DIM + TAIL_MAX_SCORE, max_score, q_mask)
        tl.store(partial_ptrs + PADDED_HEAD_DIM + TAIL_EXP_SUM, exp_sum, q_mask)


@triton.jit
def merge(
    out: tl.tensor, partials: tl.tensor, merge_list: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """The reduction of flash-decoding: rescales a token's splits to their common maximum, sums and normalises them.

    Grid: (HEADS, lanes). The lanes take the list's entries in turn, so one captured grid serves a list of any length.

    out:         (tokens, HEADS, HEAD_DIM), the tensor that `attend` knows as `q`
    partials:    (partial results, HEADS, PADDED_HEAD_DIM + TAIL) float32
    merge_list:  (1 + entries, MERGE_WORDS); its first word is the number of entries
    """
    head = tl.program_id(0)
    splits = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED_HEAD_DIM)
    for index in range(tl.program_id(1), tl.load(merge_list), tl.num_programs(1)):
        entry = merge_list + MERGE_WORDS * (1 + index)
        split_mask = splits < tl.load(entry + MERGE_NUM_SPLITS)
        partial = tl.load(entry + MERGE_FIRST_PARTIAL) + splits
        partial_ptrs = partials + (partial * HEADS + head) * (PADDED_HEAD_DIM + TAIL)
        max_scores = tl.load(partial_ptrs + PADDED_HEAD_DIM + TAIL_MAX_SCORE, split_mask, float("-inf"))
        rescale = tl.exp2(max_scores - tl.max(max_scores))
        exp_sums = tl.load(partial_ptrs + PADDED_HEAD_DIM + TAIL_EXP_SUM, split_mask, 0.0)
        exp_sum = tl.sum(exp_sums * rescale)
        split_outputs = tl.load(partial_ptrs[:, None] + dims[None, :], split_mask[:, None], 0.0)
        acc = tl.sum(split_outputs * rescale[:, None], 0)
        out_row = tl.load(entry + MERGE_TOKEN).to(tl.int64) * HEADS + head
        tl.store(out + out_row * HEAD_DIM + dims, (acc / exp_sum).to(out.dtype.element_ty), dims < HEAD_DIM)
