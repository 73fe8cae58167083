"""Paged attention for prefill and decode alike, with long rows split by length (flash-decoding).

An item of `work` is (first token, token count, position of the first token, row, splits, first partial, split).
A count of 0 is padding. Token t of a split item writes partial result number `first partial + t * splits + split`.
The first line of `merges` holds their number, and each other one is (token, splits, first partial).
D is the head size, and WIDE the power of two that holds it.
"""

import triton
import triton.language as tl

from lorafleet_shard.config.scratch.triton import PARTIAL_TAIL

LOG2_E = tl.constexpr(1.4426950408889634)
TAIL = tl.constexpr(PARTIAL_TAIL)
ITEM_WORDS = tl.constexpr(7)
MERGE_WORDS = tl.constexpr(3)
MAX_SPLITS = tl.constexpr(64)  # `merge` holds all of a head's partial results in registers


@triton.jit
def _in_head(mask: tl.tensor, D: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    mask = mask[:, None]
    if D != WIDE:
        mask = mask & (tl.arange(0, WIDE)[None, :] < D)
    return mask


@triton.jit
def key_range(item: tl.tensor, WINDOW: tl.constexpr, N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The positions that an item reads: an even share, in whole tiles of N, of all that its tokens can see."""
    position = tl.load(item + 2)
    splits = tl.load(item + 4)
    split = tl.load(item + 6)
    begin = tl.maximum(position + 1 - WINDOW, 0) // N * N if WINDOW > 0 else 0
    end = position + tl.load(item + 1)
    tiles = (end - begin + N - 1) // N
    return begin + tiles * split // splits * N, tl.minimum(begin + tiles * (split + 1) // splits * N, end)


@triton.jit(do_not_specialize=["row_blocks"])
def attend(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, partial: tl.tensor, work: tl.tensor,
    blocks: tl.tensor, row_blocks: int, scale: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
    WINDOW: tl.constexpr, M: tl.constexpr, N: tl.constexpr, SOFT_CAP: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrites each query with its result, or leaves that to `merge` if the item is one of several splits.

    A program's M rows are tokens x the query heads of one KV head.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0)
    item = work + ITEM_WORDS * tl.program_id(1)
    first, count, position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    if count == 0:
        return
    table = blocks + tl.load(item + 3) * row_blocks
    offset = tl.arange(0, M) // GROUP
    head = kv_head * GROUP + tl.arange(0, M) % GROUP
    d = tl.arange(0, WIDE)[None, :]
    row = (first + offset).to(tl.int64) * HEADS + head
    live = offset < count
    own = (position + offset)[:, None]
    query = tl.load(q + row[:, None] * D + d, _in_head(live, D, WIDE), 0.0)
    begin, end = key_range(item, WINDOW, N)

    # Online softmax in base 2: each row's top score so far, its sum of weights, and its weighted sum of values.
    top = tl.full((M,), -1e30, tl.float32)
    total = tl.full((M,), 0.0, tl.float32)
    acc = tl.full((M, WIDE), 0.0, tl.float32)
    for start in range(begin, end, N):
        n = start + tl.arange(0, N)
        place = tl.load(table + n // BLOCK, n < end, 0).to(tl.int64) * BLOCK + n % BLOCK
        at = (place[:, None] * KV_HEADS + kv_head) * D + d
        stored = _in_head(n < end, D, WIDE)
        score = tl.dot(query, tl.trans(tl.load(keys + at, stored, 0.0)), input_precision="ieee")
        if SOFT_CAP > 0:  # cap * tanh(score / cap)
            score = (2 * tl.sigmoid(score * (2 * scale / SOFT_CAP)) - 1) * (SOFT_CAP * LOG2_E)
        else:
            score *= scale * LOG2_E
        seen = n[None, :] <= own
        if WINDOW > 0:
            seen = seen & (n[None, :] > own - WINDOW)
        score = tl.where(seen, score, float("-inf"))
        new_top = tl.maximum(top, tl.max(score, 1))
        weight, fade = tl.exp2(score - new_top[:, None]), tl.exp2(top - new_top)
        value = tl.load(values + at, stored, 0.0)
        acc = tl.dot(weight.to(value.dtype), value, acc * fade[:, None], input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weight, 1)

    # Read again, so that the rows' addresses and masks hold no registers during the loop.
    row = (tl.load(item, volatile=True) + offset).to(tl.int64) * HEADS + head
    live = offset < tl.load(item + 1, volatile=True)
    splits = tl.load(item + 4)
    if splits == 1:
        result = acc / tl.where(live, total, 1.0)[:, None]
        tl.store(q + row[:, None] * D + d, result.to(q.dtype.element_ty), _in_head(live, D, WIDE))
    else:
        number = tl.load(item + 5) + offset * splits + tl.load(item + 6)
        to = partial + (number * HEADS + head) * (WIDE + TAIL)
        tl.store(to[:, None] + d, acc, live[:, None])
        tl.store(to + WIDE, top, live)
        tl.store(to + WIDE + 1, total, live)


@triton.jit
def merge(
    q: tl.tensor, partial: tl.tensor, merges: tl.tensor, HEADS: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr
) -> None:
    """Joins the splits of one head. The second grid axis is a number of lanes that take the tokens in turn."""
    head = tl.program_id(0)
    split = tl.arange(0, MAX_SPLITS)
    d = tl.arange(0, WIDE)
    for i in range(tl.program_id(1), tl.load(merges), tl.num_programs(1)):
        line = merges + MERGE_WORDS * (1 + i)
        live = split < tl.load(line + 1)
        at = partial + ((tl.load(line + 2) + split) * HEADS + head) * (WIDE + TAIL)
        top = tl.load(at + WIDE, live, float("-inf"))
        fade = tl.exp2(top - tl.max(top))
        total = tl.sum(tl.load(at + WIDE + 1, live, 0.0) * fade)
        acc = tl.sum(tl.load(at[:, None] + d[None, :], live[:, None], 0.0) * fade[:, None], 0)
        row = tl.load(line).to(tl.int64) * HEADS + head
        tl.store(q + row * D + d, (acc / total).to(q.dtype.element_ty), d < D)
