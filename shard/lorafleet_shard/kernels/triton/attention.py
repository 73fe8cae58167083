"""Paged attention for prefill and decode alike.

`work[i]` is (first token, token count, position of the first token, row); a count of 0 is padding.
D is the head size, and WIDE the power of two that holds it.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
TAIL = tl.constexpr(16)  # a partial result is WIDE sums, then its top score and total, padded to stay aligned


@triton.jit
def _in_head(mask: tl.tensor, D: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    mask = mask[:, None]
    if D != WIDE:
        mask = mask & (tl.arange(0, WIDE)[None, :] < D)
    return mask


@triton.jit(do_not_specialize=["row_blocks"])
def attend(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, partial: tl.tensor, work: tl.tensor,
    blocks: tl.tensor, row_blocks: int, scale: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
    WINDOW: tl.constexpr, M: tl.constexpr, N: tl.constexpr, SPLIT: tl.constexpr, SOFT_CAP: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrites each query with its result. A program's M rows are tokens x the query heads of one KV head.

    With SPLIT > 1 the keys are divided among programs, and `merge` joins their results.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, item, split = tl.program_id(0), work + 4 * tl.program_id(1), tl.program_id(2)
    first, count, position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    if count == 0:
        return
    table = blocks + tl.load(item + 3) * row_blocks
    offset, d = tl.arange(0, M) // GROUP, tl.arange(0, WIDE)[None, :]
    row = (first + offset).to(tl.int64) * HEADS + kv_head * GROUP + tl.arange(0, M) % GROUP
    live, own = offset < count, (position + offset)[:, None]
    query = tl.load(q + row[:, None] * D + d, _in_head(live, D, WIDE), 0.0)
    begin = tl.maximum(position + 1 - WINDOW, 0) // N * N if WINDOW > 0 else 0
    share = (position + count - begin + SPLIT * N - 1) // (SPLIT * N) * N
    end = tl.minimum(position + count, begin + (split + 1) * share)
    top, total = tl.full((M,), -1e30, tl.float32), tl.full((M,), 0.0, tl.float32)
    acc = tl.full((M, WIDE), 0.0, tl.float32)
    for start in range(begin + split * share, end, N):
        n = start + tl.arange(0, N)
        place = tl.load(table + n // BLOCK, n < end, 0).to(tl.int64) * BLOCK + n % BLOCK
        at, stored = (place[:, None] * KV_HEADS + kv_head) * D + d, _in_head(n < end, D, WIDE)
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
    if SPLIT == 1:
        result = acc / tl.where(live, total, 1.0)[:, None]
        tl.store(q + row[:, None] * D + d, result.to(q.dtype.element_ty), _in_head(live, D, WIDE))
    else:
        to = partial + (row * SPLIT + split) * (WIDE + TAIL)
        tl.store(to[:, None] + d, acc, live[:, None])
        tl.store(to + WIDE, top, live)
        tl.store(to + WIDE + 1, total, live)


@triton.jit
def merge(
    q: tl.tensor, partial: tl.tensor, work: tl.tensor,
    HEADS: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    """Joins the splits of one head of one single-token item."""
    item = work + 4 * tl.program_id(1)
    if tl.load(item + 1) == 0:
        return
    row, d = tl.load(item) * HEADS + tl.program_id(0), tl.arange(0, WIDE)
    at = partial + (row * SPLIT + tl.arange(0, SPLIT)) * (WIDE + TAIL)
    top = tl.load(at + WIDE)
    fade = tl.exp2(top - tl.max(top))
    acc = tl.sum(tl.load(at[:, None] + d[None, :]) * fade[:, None], 0) / tl.sum(tl.load(at + WIDE + 1) * fade)
    tl.store(q + row * D + d, acc.to(q.dtype.element_ty), d < D)
