"""All adapters' changes to the embedding and the LM head at once, read where they lie in the paged adapter pool.

An adapter may hold these tensors for either table, each stored row by row across its pages. They apply in this order:

ids:          (replaced rows,) int32, in rising order: the tokens whose rows it replaces, such as added tokens
rows:         (replaced rows, HIDDEN), their new rows
tall, wide:   (vocabulary, rank) and (rank, HIDDEN), a LoRA; their product is added to the table
gain, shift:  one for each output; y becomes y * (1 + gain) + shift

The first grid axis counts spans: up to ROWS consecutive tokens of one adapter. So the spans of one adapter take the
same tile of its weights at about the same time, and all but the first find it in the L2 cache.

The kernels share these arguments:

spans:       (spans, SPAN_WORDS) int64
pool:        (pages, PAGE)
page_table:  (LoRA slots, page_table_stride), each adapter's pages
COLUMNS:     the columns of the hidden dimension in one tile
"""

import triton
import triton.language as tl

RANK = tl.constexpr(16)  # a LoRA's rank is padded to a multiple of this

# The fields of a span.
SPAN_FIRST_TOKEN = tl.constexpr(0)
SPAN_NUM_TOKENS = tl.constexpr(1)
SPAN_LORA_SLOT = tl.constexpr(2)
SPAN_VOCAB = tl.constexpr(3)  # the size of the adapter's vocabulary
SPAN_REPLACED_ROWS = tl.constexpr(4)
SPAN_PADDED_RANK = tl.constexpr(5)
# These hold the offset of a tensor's first element in the adapter, or -1 if it has no such tensor.
SPAN_IDS = tl.constexpr(6)
SPAN_ROWS = tl.constexpr(7)
SPAN_TALL = tl.constexpr(8)
SPAN_WIDE = tl.constexpr(9)
SPAN_GAIN = tl.constexpr(10)
SPAN_SHIFT = tl.constexpr(11)
SPAN_WORDS = tl.constexpr(12)


@triton.jit
def _load_span(
    spans: tl.tensor, page_table: tl.tensor, page_table_stride: int, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to this program's span and to its adapter's pages, its tokens as (ROWS, 1), and which of them exist."""
    span = spans + tl.program_id(0) * SPAN_WORDS
    rows = tl.arange(0, ROWS)[:, None]
    pages = page_table + tl.load(span + SPAN_LORA_SLOT) * page_table_stride
    tokens = tl.load(span + SPAN_FIRST_TOKEN) + rows
    token_mask = rows < tl.load(span + SPAN_NUM_TOKENS)
    return span, pages, tokens, token_mask


@triton.jit
def _pool_offsets(pages: tl.tensor, offsets: tl.tensor, mask: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Translates offsets in an adapter to offsets in the pool. PAGE is a power of two: unsigned division is a shift."""
    page = tl.load(pages + offsets.to(tl.uint64) // PAGE, mask, 0)
    return page.to(tl.int64) * PAGE + (offsets & (PAGE - 1))


@triton.jit
def _load_ids(
    pool: tl.tensor, pages: tl.tensor, span: tl.tensor, indexes: tl.tensor, mask: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """ids[indexes]. The pool has the model's dtype, and each id lies in it as the bits of an int32."""
    ELEMENTS_PER_ID: tl.constexpr = 32 // pool.dtype.element_ty.primitive_bitwidth
    offsets = tl.load(span + SPAN_IDS) + indexes * ELEMENTS_PER_ID
    id_ptrs = (pool + _pool_offsets(pages, offsets, mask, PAGE)).to(tl.pointer_type(tl.int32))
    return tl.load(id_ptrs, mask, 0)


@triton.jit
def _load_ranks(pool: tl.tensor, pages: tl.tensor, starts: tl.tensor, mask: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """(rows, RANK): the elements of `tall` from each of the (rows, 1) starts. Its padding keeps them in one page."""
    offsets = tl.multiple_of(_pool_offsets(pages, starts, mask, PAGE), (RANK, RANK))
    return tl.load(pool + offsets + tl.arange(0, RANK)[None, :], mask, 0.0)


@triton.jit
def _load_columns(
    pool: tl.tensor, pages: tl.tensor, row_starts: tl.tensor, mask: tl.tensor, first_column: tl.tensor,
    HIDDEN: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(rows, COLUMNS): a tile of the adapter's rows of HIDDEN elements that begin at the (rows, 1) `row_starts`."""
    columns = tl.arange(0, COLUMNS)[None, :]
    if HIDDEN % COLUMNS == 0:  # a row of the tile then lies in one page, so one look-up serves a vectorised load
        tile_starts = _pool_offsets(pages, row_starts + first_column, mask, PAGE)
        offsets = tl.multiple_of(tile_starts, (COLUMNS, COLUMNS)) + columns
    else:
        mask &= first_column + columns < HIDDEN
        offsets = _pool_offsets(pages, row_starts + first_column + columns, mask, PAGE)
    return tl.load(pool + offsets, mask, 0.0)


@triton.jit
def _matmul_rows(
    hidden: tl.tensor, tokens: tl.tensor, token_mask: tl.tensor, pool: tl.tensor, pages: tl.tensor,
    row_starts: tl.tensor, row_mask: tl.tensor, HIDDEN: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(tokens, rows): the tokens' hidden states times the adapter's rows that begin at the (rows, 1) `row_starts`."""
    acc = tl.zeros((tokens.shape[0], row_starts.shape[0]), tl.float32)
    for first_column in range(0, HIDDEN, COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(hidden + tokens * HIDDEN + columns, token_mask & (columns < HIDDEN), 0.0)
        weights = _load_columns(pool, pages, row_starts, row_mask, first_column, HIDDEN, COLUMNS, PAGE)
        acc = tl.dot(x, tl.trans(weights), acc, input_precision="ieee")
    return acc


@triton.jit
def _gain_and_shift(
    y: tl.tensor, pool: tl.tensor, pages: tl.tensor, span: tl.tensor, columns: tl.tensor, mask: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """y * (1 + gain) + shift, with whichever of the two the adapter has. `columns` and `mask` have one dimension."""
    gain_start = tl.load(span + SPAN_GAIN)
    if gain_start >= 0:
        gain = tl.load(pool + _pool_offsets(pages, gain_start + columns, mask, PAGE), mask, 0.0)
        y += y * gain[None, :]
    shift_start = tl.load(span + SPAN_SHIFT)
    if shift_start >= 0:
        shift = tl.load(pool + _pool_offsets(pages, shift_start + columns, mask, PAGE), mask, 0.0)
        y += shift[None, :]
    return y


@triton.jit(do_not_specialize=["page_table_stride"])
def embed_adapted(
    embeddings: tl.tensor, token_ids: tl.tensor,
    spans: tl.tensor, pool: tl.tensor, page_table: tl.tensor, page_table_stride: int,
    HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """Turns the base model's embeddings into each token's adapter's, in place: replaced rows, LoRA, gain and shift.

    The LoRA's shrink is a look-up, so its term is tall[token id] @ wide.

    Grid: (spans, tiles of COLUMNS).

    embeddings:  (tokens, HIDDEN)
    token_ids:   (tokens,)
    """
    span, pages, tokens, token_mask = _load_span(spans, page_table, page_table_stride, ROWS)
    first_column = tl.program_id(1) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    column_mask = columns < HIDDEN
    embedding_ptrs = embeddings + tokens * HIDDEN + columns[None, :]
    y = tl.load(embedding_ptrs, token_mask & column_mask[None, :], 0.0).to(tl.float32)
    ids = tl.load(token_ids + tokens, token_mask, 0)

    remaining = tl.load(span + SPAN_REPLACED_ROWS)
    if remaining > 0:
        # A binary search finds, for each token, the last replaced id that is not above the token's own.
        index = tl.zeros((ROWS, 1), tl.int64)
        while remaining > 1:
            half = remaining // 2
            middle_ids = _load_ids(pool, pages, span, index + half, token_mask, PAGE)
            index = tl.where(middle_ids <= ids, index + half, index)
            remaining -= half
        is_replaced = token_mask & (_load_ids(pool, pages, span, index, token_mask, PAGE) == ids)
        row_starts = tl.load(span + SPAN_ROWS) + index * HIDDEN
        new_rows = _load_columns(pool, pages, row_starts, is_replaced, first_column, HIDDEN, COLUMNS, PAGE)
        y = tl.where(is_replaced, new_rows.to(tl.float32), y)

    rank = tl.load(span + SPAN_PADDED_RANK)
    in_vocab = token_mask & (ids < tl.load(span + SPAN_VOCAB))
    for first_rank in range(0, rank, RANK):
        tall_starts = tl.load(span + SPAN_TALL) + ids * rank + first_rank
        tall = _load_ranks(pool, pages, tall_starts, in_vocab, PAGE)
        ranks = first_rank + tl.arange(0, RANK)[:, None]
        wide_starts = tl.load(span + SPAN_WIDE) + ranks * HIDDEN
        wide = _load_columns(pool, pages, wide_starts, ranks < rank, first_column, HIDDEN, COLUMNS, PAGE)
        y = tl.dot(tall, wide, y, input_precision="ieee")

    y = _gain_and_shift(y, pool, pages, span, columns, column_mask, PAGE)
    tl.store(embedding_ptrs, y.to(embeddings.dtype.element_ty), token_mask & column_mask[None, :])


@triton.jit(do_not_specialize=["logits_stride", "page_table_stride"])
def head_replace(
    logits: tl.tensor, logits_stride: int, hidden: tl.tensor,
    spans: tl.tensor, pool: tl.tensor, page_table: tl.tensor, page_table_stride: int,
    HIDDEN: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """Overwrites the logits of the LM head's replaced rows: logits[token, ids] = hidden[token] @ rows.T.

    Grid: (spans, tiles of TILE replaced rows), with enough tiles for the adapter that replaces the most.

    logits:  (tokens, logits_stride)
    hidden:  (tokens, HIDDEN)
    """
    span, pages, tokens, token_mask = _load_span(spans, page_table, page_table_stride, ROWS)
    replaced_rows = tl.load(span + SPAN_REPLACED_ROWS)
    first_row = tl.program_id(1).to(tl.int64) * TILE
    if first_row < replaced_rows:
        rows = first_row + tl.arange(0, TILE)
        row_starts = tl.load(span + SPAN_ROWS) + rows[:, None] * HIDDEN
        row_mask = rows < replaced_rows
        y = _matmul_rows(hidden, tokens, token_mask, pool, pages, row_starts, row_mask[:, None], HIDDEN, COLUMNS, PAGE)
        ids = _load_ids(pool, pages, span, rows, row_mask, PAGE)
        logit_ptrs = logits + tokens * logits_stride + ids[None, :]
        tl.store(logit_ptrs, y.to(logits.dtype.element_ty), token_mask & row_mask[None, :])


@triton.jit(do_not_specialize=["page_table_stride"])
def head_shrink(
    low_rank: tl.tensor, hidden: tl.tensor,
    spans: tl.tensor, pool: tl.tensor, page_table: tl.tensor, page_table_stride: int,
    HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """SGMV shrink for the LM head's LoRA: low_rank[token] = hidden[token] @ wide.T.

    Grid: (spans, blocks of RANK ranks), with enough blocks for the adapter of the highest rank.

    low_rank:  (tokens, MAX_RANK)
    hidden:    (tokens, HIDDEN)
    """
    span, pages, tokens, token_mask = _load_span(spans, page_table, page_table_stride, ROWS)
    rank = tl.load(span + SPAN_PADDED_RANK)
    first_rank = tl.program_id(1) * RANK
    if first_rank < rank:
        ranks = first_rank + tl.arange(0, RANK)
        wide_starts = tl.load(span + SPAN_WIDE) + ranks[:, None] * HIDDEN
        rank_mask = ranks[:, None] < rank
        y = _matmul_rows(hidden, tokens, token_mask, pool, pages, wide_starts, rank_mask, HIDDEN, COLUMNS, PAGE)
        tl.store(low_rank + tokens * MAX_RANK + ranks[None, :], y.to(low_rank.dtype.element_ty), token_mask)


@triton.jit(do_not_specialize=["logits_stride", "page_table_stride"])
def head_expand(
    logits: tl.tensor, logits_stride: int, low_rank: tl.tensor,
    spans: tl.tensor, pool: tl.tensor, page_table: tl.tensor, page_table_stride: int,
    ROWS: tl.constexpr, TILE: tl.constexpr, PAGE: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """SGMV expand for the LM head's LoRA, in place: logits = (logits + low_rank @ tall.T) * (1 + gain) + shift.

    Grid: (spans, tiles of TILE token ids), with enough tiles for the adapter with the largest vocabulary.

    logits:    (tokens, logits_stride)
    low_rank:  (tokens, MAX_RANK), from `head_shrink`
    """
    span, pages, tokens, token_mask = _load_span(spans, page_table, page_table_stride, ROWS)
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    in_vocab = ids < tl.load(span + SPAN_VOCAB)
    logit_ptrs = logits + tokens * logits_stride + ids[None, :]
    y = tl.load(logit_ptrs, token_mask & in_vocab[None, :], 0.0).to(tl.float32)
    rank = tl.load(span + SPAN_PADDED_RANK)
    for first_rank in range(0, rank, RANK):
        shrunk = tl.load(low_rank + tokens * MAX_RANK + first_rank + tl.arange(0, RANK)[None, :], token_mask, 0.0)
        tall_starts = tl.load(span + SPAN_TALL) + ids[:, None] * rank + first_rank
        tall = _load_ranks(pool, pages, tall_starts, in_vocab[:, None], PAGE)
        y = tl.dot(shrunk, tl.trans(tall), y, input_precision="ieee")
    y = _gain_and_shift(y, pool, pages, span, ids, in_vocab, PAGE)
    tl.store(logit_ptrs, y.to(logits.dtype.element_ty), token_mask & in_vocab[None, :])
