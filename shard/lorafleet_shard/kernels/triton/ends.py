"""All adapters' changes to the embedding and the head at once, read where they lie in the paged pool.

`adapters.reduced.LoRAWeights.ends` says what the tensors mean. Each is stored row by row, across pages.
The first grid axis counts spans: up to ROWS consecutive tokens of one adapter. So the spans of one adapter take the
same tile of its weights at about the same time, and all but the first find it in the L2 cache.
"""

import triton
import triton.language as tl

RANK = tl.constexpr(16)  # a LoRA's rank is padded to a multiple of this

# The fields of a span. Those named after a tensor hold its first element in the adapter, or -1 if there is none.
FIRST_TOKEN = tl.constexpr(0)
TOKENS = tl.constexpr(1)
SLOT = tl.constexpr(2)
VOCAB = tl.constexpr(3)
REPLACED_ROWS = tl.constexpr(4)
PADDED_RANK = tl.constexpr(5)
IDS = tl.constexpr(6)
SAVED = tl.constexpr(7)  # the tensor called "rows"
TALL = tl.constexpr(8)
WIDE = tl.constexpr(9)
GAIN = tl.constexpr(10)
SHIFT = tl.constexpr(11)
FIELDS = tl.constexpr(12)


@triton.jit
def _span(
    spans: tl.tensor, page_table: tl.tensor, slot_pages: int, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's span, its adapter's pages, its tokens as (ROWS, 1), and which of those are real."""
    span = spans + tl.program_id(0) * FIELDS
    rows = tl.arange(0, ROWS)[:, None]
    pages = page_table + tl.load(span + SLOT) * slot_pages
    return span, pages, tl.load(span + FIRST_TOKEN) + rows, rows < tl.load(span + TOKENS)


@triton.jit
def _locate(pages: tl.tensor, elements: tl.tensor, live: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """From an adapter's elements to the pool's. PAGE is a power of two, so unsigned division is a shift."""
    page = tl.load(pages + elements.to(tl.uint64) // PAGE, live, 0)
    return page.to(tl.int64) * PAGE + (elements & (PAGE - 1))


@triton.jit
def _load_ids(
    pool: tl.tensor, pages: tl.tensor, span: tl.tensor, indexes: tl.tensor, live: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """Token ids lie in the pool as the bits of an int32, in rising order."""
    elements = tl.load(span + IDS) + indexes * (32 // pool.dtype.element_ty.primitive_bitwidth)
    return tl.load((pool + _locate(pages, elements, live, PAGE)).to(tl.pointer_type(tl.int32)), live, 0)


@triton.jit
def _load_ranks(pool: tl.tensor, pages: tl.tensor, starts: tl.tensor, live: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """RANK elements from each of the (rows, 1) starts in `tall`. Its padding keeps them within one page."""
    places = tl.multiple_of(_locate(pages, starts, live, PAGE), (RANK, RANK))
    return tl.load(pool + places + tl.arange(0, RANK)[None, :], live, 0.0)


@triton.jit
def _load_columns(
    pool: tl.tensor, pages: tl.tensor, starts: tl.tensor, live: tl.tensor, column: tl.tensor,
    HIDDEN: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """COLUMNS elements, from `column` on, of the rows of HIDDEN elements that begin at the (rows, 1) starts."""
    columns = tl.arange(0, COLUMNS)[None, :]
    if HIDDEN % COLUMNS == 0:  # a row's columns then lie in one page, so one look-up serves a wide load
        places = tl.multiple_of(_locate(pages, starts + column, live, PAGE), (COLUMNS, COLUMNS)) + columns
    else:
        live &= column + columns < HIDDEN
        places = _locate(pages, starts + column + columns, live, PAGE)
    return tl.load(pool + places, live, 0.0)


@triton.jit
def _multiply(
    hidden: tl.tensor, token: tl.tensor, live: tl.tensor, pool: tl.tensor, pages: tl.tensor,
    starts: tl.tensor, exists: tl.tensor, HIDDEN: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(tokens, rows): the tokens' hidden states times the adapter's rows that begin at the (rows, 1) starts."""
    total = tl.zeros((token.shape[0], starts.shape[0]), tl.float32)
    for column in range(0, HIDDEN, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(hidden + token * HIDDEN + columns, live & (columns < HIDDEN), 0.0)
        weights = _load_columns(pool, pages, starts, exists, column, HIDDEN, COLUMNS, PAGE)
        total = tl.dot(x, tl.trans(weights), total, input_precision="ieee")
    return total


@triton.jit
def _gain_and_shift(
    y: tl.tensor, pool: tl.tensor, pages: tl.tensor, span: tl.tensor, columns: tl.tensor, exists: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`columns` and `exists` have one dimension."""
    gain = tl.load(span + GAIN)
    if gain >= 0:
        y += y * tl.load(pool + _locate(pages, gain + columns, exists, PAGE), exists, 0.0)[None, :]
    shift = tl.load(span + SHIFT)
    if shift >= 0:
        y += tl.load(pool + _locate(pages, shift + columns, exists, PAGE), exists, 0.0)[None, :]
    return y


@triton.jit(do_not_specialize=["slot_pages"])
def embed_adapted(
    x: tl.tensor, token_ids: tl.tensor, spans: tl.tensor, pool: tl.tensor, page_table: tl.tensor, slot_pages: int,
    HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """Turns some columns of the base's embeddings into the adapter's: replaced rows, then LoRA, then the gain."""
    span, pages, token, live = _span(spans, page_table, slot_pages, ROWS)
    column = tl.program_id(1) * COLUMNS
    columns = column + tl.arange(0, COLUMNS)
    exists = columns < HIDDEN
    own = x + token * HIDDEN + columns[None, :]
    y = tl.load(own, live & exists[None, :], 0.0).to(tl.float32)
    ids = tl.load(token_ids + token, live, 0)

    remaining = tl.load(span + REPLACED_ROWS)
    if remaining > 0:
        at = tl.zeros((ROWS, 1), tl.int64)  # by binary search, the last replaced id that is not above the token's
        while remaining > 1:
            half = remaining // 2
            at = tl.where(_load_ids(pool, pages, span, at + half, live, PAGE) <= ids, at + half, at)
            remaining -= half
        found = live & (_load_ids(pool, pages, span, at, live, PAGE) == ids)
        saved = _load_columns(pool, pages, tl.load(span + SAVED) + at * HIDDEN, found, column, HIDDEN, COLUMNS, PAGE)
        y = tl.where(found, saved.to(tl.float32), y)

    rank = tl.load(span + PADDED_RANK)
    known = live & (ids < tl.load(span + VOCAB))
    for first in range(0, rank, RANK):
        tall = _load_ranks(pool, pages, tl.load(span + TALL) + ids * rank + first, known, PAGE)
        ranks = first + tl.arange(0, RANK)[:, None]
        starts = tl.load(span + WIDE) + ranks * HIDDEN
        wide = _load_columns(pool, pages, starts, ranks < rank, column, HIDDEN, COLUMNS, PAGE)
        y = tl.dot(tall, wide, y, input_precision="ieee")

    y = _gain_and_shift(y, pool, pages, span, columns, exists, PAGE)
    tl.store(own, y.to(x.dtype.element_ty), live & exists[None, :])


@triton.jit(do_not_specialize=["width", "slot_pages"])
def head_replace(
    logits: tl.tensor, width: int, hidden: tl.tensor,
    spans: tl.tensor, pool: tl.tensor, page_table: tl.tensor, slot_pages: int,
    HIDDEN: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """logits[token, ids] = hidden[token] @ saved.T, for TILE of the adapter's saved rows."""
    span, pages, token, live = _span(spans, page_table, slot_pages, ROWS)
    count = tl.load(span + REPLACED_ROWS)
    first = tl.program_id(1).to(tl.int64) * TILE
    if first < count:
        rows = first + tl.arange(0, TILE)
        starts = tl.load(span + SAVED) + rows[:, None] * HIDDEN
        exists = rows < count
        y = _multiply(hidden, token, live, pool, pages, starts, exists[:, None], HIDDEN, COLUMNS, PAGE)
        ids = _load_ids(pool, pages, span, rows, exists, PAGE)
        tl.store(logits + token * width + ids[None, :], y.to(logits.dtype.element_ty), live & exists[None, :])


@triton.jit(do_not_specialize=["slot_pages"])
def head_shrink(
    low: tl.tensor, hidden: tl.tensor, spans: tl.tensor, pool: tl.tensor, page_table: tl.tensor, slot_pages: int,
    HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """low[token] = hidden[token] @ wide.T, for RANK of the ranks."""
    span, pages, token, live = _span(spans, page_table, slot_pages, ROWS)
    rank = tl.load(span + PADDED_RANK)
    first = tl.program_id(1) * RANK
    if first < rank:
        ranks = first + tl.arange(0, RANK)
        starts = tl.load(span + WIDE) + ranks[:, None] * HIDDEN
        y = _multiply(hidden, token, live, pool, pages, starts, ranks[:, None] < rank, HIDDEN, COLUMNS, PAGE)
        tl.store(low + token * MAX_RANK + ranks[None, :], y.to(low.dtype.element_ty), live)


@triton.jit(do_not_specialize=["width", "slot_pages"])
def head_expand(
    logits: tl.tensor, width: int, low: tl.tensor,
    spans: tl.tensor, pool: tl.tensor, page_table: tl.tensor, slot_pages: int,
    ROWS: tl.constexpr, TILE: tl.constexpr, PAGE: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """logits[token] = (logits[token] + low[token] @ tall.T) * (1 + gain) + shift, for TILE of the vocabulary."""
    span, pages, token, live = _span(spans, page_table, slot_pages, ROWS)
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    exists = ids < tl.load(span + VOCAB)
    own = logits + token * width + ids[None, :]
    y = tl.load(own, live & exists[None, :], 0.0).to(tl.float32)
    rank = tl.load(span + PADDED_RANK)
    for first in range(0, rank, RANK):
        x = tl.load(low + token * MAX_RANK + first + tl.arange(0, RANK)[None, :], live, 0.0)
        tall = _load_ranks(pool, pages, tl.load(span + TALL) + ids[:, None] * rank + first, exists[:, None], PAGE)
        y = tl.dot(x, tl.trans(tall), y, input_precision="ieee")
    y = _gain_and_shift(y, pool, pages, span, ids, exists, PAGE)
    tl.store(own, y.to(logits.dtype.element_ty), live & exists[None, :])
