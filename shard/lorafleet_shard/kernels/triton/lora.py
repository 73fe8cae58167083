"""Batched LoRA for any mix of adapters, as in Punica's SGMV: `shrink` multiplies by A, and `expand` by B.

The weights are read where they lie in the paged adapter pool, in tiles of RANK by WIDTH elements, with the LoRA scale
already multiplied into B (see `config.lora_layout`). A rank block is RANK consecutive ranks.

Tokens are ordered by adapter, and cut into spans (SGMV's segments) of at most ROWS tokens of one adapter. The last grid
axis of each kernel is a number of lanes that take the spans in turn, so one captured grid serves any mix of adapters.

A fused linear layer has up to three projections, such as q, k and v. Each is a module with a LoRA of its own.

The kernels share these arguments:

low_rank:      (tokens, MAX_PROJECTIONS, splits, MAX_RANK) float32, x @ A.T as a partial sum for each split of K
first_module:  the number of the layer's first projection; the others follow it
spans:         int32; the number of spans, three unused words, and then SPAN_WORDS for each span
pool:          (pages, PAGE_TILES, RANK * WIDTH)
page_table:    (LoRA slots, page_table_stride), each adapter's pages
module_table:  (LoRA slots, MODULES, MODULE_WORDS), where each module's tiles lie in its adapter
"""

import triton
import triton.language as tl

from lorafleet_shard.kernels.triton.pointwise import activation

RANK = tl.constexpr(16)  # the ranks in a tile, which is the fewest that `tl.dot` takes
MAX_PROJECTIONS = tl.constexpr(3)

SPANS_HEADER_WORDS = tl.constexpr(4)
# The fields of a span.
SPAN_FIRST_TOKEN = tl.constexpr(0)
SPAN_NUM_TOKENS = tl.constexpr(1)
SPAN_LORA_SLOT = tl.constexpr(2)
SPAN_WORDS = tl.constexpr(3)

# The fields of an entry in the module table. The tiles of A and of B are ordered by (rank block, column tile).
MODULE_FIRST_A_TILE = tl.constexpr(0)
MODULE_FIRST_B_TILE = tl.constexpr(1)
MODULE_RANK_BLOCKS = tl.constexpr(2)  # 0 where the adapter leaves the module alone
MODULE_WORDS = tl.constexpr(3)


@triton.jit
def load_span(spans: tl.tensor, index: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A span's tokens as (ROWS, 1), the mask of those that exist, and its LoRA slot."""
    span = spans + SPANS_HEADER_WORDS + SPAN_WORDS * index
    rows = tl.arange(0, ROWS)[:, None]
    tokens = (tl.load(span + SPAN_FIRST_TOKEN) + rows).to(tl.int64)
    token_mask = rows < tl.load(span + SPAN_NUM_TOKENS)
    return tokens, token_mask, tl.load(span + SPAN_LORA_SLOT)


@triton.jit
def load_tile(
    pool: tl.tensor, pages: tl.tensor, tile: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(HEIGHT, WIDTH): an adapter's tile with this number. `pages` is the adapter's row of the page table."""
    page = tl.load(pages + tile // PAGE_TILES).to(tl.int64)
    start = tl.multiple_of((page * PAGE_TILES + tile % PAGE_TILES) * (HEIGHT * WIDTH), 16)
    return tl.load(pool + start + tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _activation_mask(token_mask: tl.tensor, columns: tl.tensor, size: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    """The mask for a tile of activations. With EVEN, whole tiles cover `size` exactly, so columns need no check."""
    mask = token_mask
    if not EVEN:
        mask = mask & (columns < size)
    return mask


@triton.jit
def _shrink_span(
    x_rows: tl.tensor, out_rows: tl.tensor, token_mask: tl.tensor, pool: tl.tensor, pages: tl.tensor,
    first_a_tile: tl.tensor, rank_blocks: tl.tensor,
    K: tl.constexpr, PASS_RANKS: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """x @ A.T for one span and this program's split of K, with one pass over x for every PASS_RANKS ranks.

    `x_rows` and `out_rows` are (ROWS, 1), and point to the start of each token's row.
    """
    COLUMN_TILES: tl.constexpr = (K + WIDTH - 1) // WIDTH
    # A pass with more ranks takes half a tile's width at a time, and so needs no more registers or shared memory.
    TILE_K: tl.constexpr = WIDTH if PASS_RANKS == RANK else WIDTH // 2
    K_TILES: tl.constexpr = COLUMN_TILES * WIDTH // TILE_K
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    for rank_block in range(0, rank_blocks, PASS_RANKS // RANK):
        ranks = rank_block * RANK + tl.arange(0, PASS_RANKS)
        acc = tl.zeros((token_mask.shape[0], PASS_RANKS), tl.float32)
        for k_tile in range(K_TILES * split // num_splits, K_TILES * (split + 1) // num_splits):
            column_tile = k_tile // (WIDTH // TILE_K)
            columns = k_tile * TILE_K + tl.arange(0, TILE_K)[None, :]
            x = tl.load(x_rows + columns, _activation_mask(token_mask, columns, K, K % WIDTH == 0), 0.0)
            if PASS_RANKS == RANK:
                a_tile = first_a_tile + rank_block * COLUMN_TILES + column_tile
                a = load_tile(pool, pages, a_tile, RANK, WIDTH, PAGE_TILES)
            else:
                # Stack the same half of several rank blocks' tiles, each of which may be in a page of its own.
                # Blocks past the adapter's last read that one again, and nothing uses their results.
                pass_blocks = rank_block + tl.arange(0, PASS_RANKS // RANK)[:, None, None]
                a_tiles = first_a_tile + tl.minimum(pass_blocks, rank_blocks - 1) * COLUMN_TILES + column_tile
                page = tl.load(pages + a_tiles // PAGE_TILES).to(tl.int64)
                tile_ptrs = pool + (page * PAGE_TILES + a_tiles % PAGE_TILES) * (RANK * WIDTH)
                half_ptrs = tile_ptrs + k_tile % 2 * TILE_K
                offsets = tl.arange(0, RANK)[None, :, None] * WIDTH + tl.arange(0, TILE_K)[None, None, :]
                a = tl.reshape(tl.load(half_ptrs + offsets), (PASS_RANKS, TILE_K))
            acc = tl.dot(x, tl.trans(a), acc, input_precision="ieee")
        tl.store(out_rows + ranks[None, :], acc, token_mask)


@triton.jit(do_not_specialize=["first_module", "page_table_stride"])
def shrink(
    x: tl.tensor, low_rank: tl.tensor, first_module: int, spans: tl.tensor,
    pool: tl.tensor, page_table: tl.tensor, module_table: tl.tensor, page_table_stride: int,
    K: tl.constexpr, PASS_RANKS: tl.constexpr, ROWS: tl.constexpr,
    MODULES: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """SGMV shrink with split-K: low_rank[token, projection, split] = x[token] @ A.T over that split of K.

    `sum_low` or `expand` adds up the splits, so there are no atomics.

    Grid: (projections, splits, lanes).

    x:           (tokens, K)
    PASS_RANKS:  the ranks that one pass over x computes, for an adapter with more than one rank block
    """
    tl.static_assert(MAX_RANK % PASS_RANKS == 0)  # a pass writes all its ranks, even those that the adapter lacks
    projection = tl.program_id(0)
    split = tl.program_id(1)
    for span in range(tl.program_id(2), tl.load(spans), tl.num_programs(2)):
        tokens, token_mask, lora_slot = load_span(spans, span, ROWS)
        module = module_table + (lora_slot * MODULES + first_module + projection) * MODULE_WORDS
        first_a_tile = tl.load(module + MODULE_FIRST_A_TILE)
        rank_blocks = tl.load(module + MODULE_RANK_BLOCKS)
        pages = page_table + lora_slot * page_table_stride
        out_rows = low_rank + ((tokens * MAX_PROJECTIONS + projection) * tl.num_programs(1) + split) * MAX_RANK
        if PASS_RANKS > RANK and rank_blocks > 1:
            _shrink_span(
                x + tokens * K, out_rows, token_mask, pool, pages, first_a_tile, rank_blocks,
                K=K, PASS_RANKS=PASS_RANKS, WIDTH=WIDTH, PAGE_TILES=PAGE_TILES,
            )  # fmt: skip
        else:
            _shrink_span(
                x + tokens * K, out_rows, token_mask, pool, pages, first_a_tile, rank_blocks,
                K=K, PASS_RANKS=RANK, WIDTH=WIDTH, PAGE_TILES=PAGE_TILES,
            )  # fmt: skip


@triton.jit(do_not_specialize=["first_module", "num_splits"])
def sum_low(
    split_low_rank: tl.tensor, low_rank: tl.tensor, num_splits: int, first_module: int, spans: tl.tensor,
    module_table: tl.tensor,
    ROWS: tl.constexpr, MOST_SPLITS: tl.constexpr, MODULES: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """The split-K reduction after `shrink`, done once here so that the many programs of `expand` need not each do it.

    Grid: (projections, lanes).

    split_low_rank:  (tokens, MAX_PROJECTIONS, num_splits, MAX_RANK), with at most MOST_SPLITS splits
    low_rank:        (tokens, MAX_PROJECTIONS, 1, MAX_RANK)
    """
    projection = tl.program_id(0)
    splits = tl.arange(0, MOST_SPLITS)[:, None, None]
    for span in range(tl.program_id(1), tl.load(spans), tl.num_programs(1)):
        tokens, token_mask, lora_slot = load_span(spans, span, ROWS)
        rows = tokens * MAX_PROJECTIONS + projection
        module = module_table + (lora_slot * MODULES + first_module + projection) * MODULE_WORDS
        for rank_block in range(tl.load(module + MODULE_RANK_BLOCKS)):
            ranks = rank_block * RANK + tl.arange(0, RANK)[None, :]
            offsets = (rows * num_splits * MAX_RANK + ranks)[None, :, :] + splits * MAX_RANK  # (splits, ROWS, RANK)
            partials = tl.load(split_low_rank + offsets, token_mask[None, :, :] & (splits < num_splits), 0.0)
            tl.store(low_rank + rows * MAX_RANK + ranks, tl.sum(partials, 0), token_mask)


@triton.jit
def _add_delta(
    acc: tl.tensor, low_rank: tl.tensor, pool: tl.tensor, pages: tl.tensor, module: tl.tensor, tokens: tl.tensor,
    token_mask: tl.tensor, projection: tl.tensor, column_tile: tl.tensor, column_tiles: tl.tensor,
    SPLIT: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr, MAX_RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """acc + low_rank @ B.T as (ROWS, WIDTH), for one span and one of a projection's `column_tiles` tiles of outputs.

    `module` points to the projection's entry in the module table.
    """
    first_b_tile = tl.load(module + MODULE_FIRST_B_TILE)
    for rank_block in range(tl.load(module + MODULE_RANK_BLOCKS)):
        b = load_tile(pool, pages, first_b_tile + rank_block * column_tiles + column_tile, WIDTH, RANK, PAGE_TILES)
        low_rank_rows = low_rank + (tokens * MAX_PROJECTIONS + projection) * SPLIT * MAX_RANK
        low_rank_ptrs = low_rank_rows + rank_block * RANK + tl.arange(0, RANK)[None, :]
        shrunk = tl.load(low_rank_ptrs, token_mask, 0.0)
        for split in tl.static_range(1, SPLIT):
            shrunk += tl.load(low_rank_ptrs + split * MAX_RANK, token_mask, 0.0)
        acc = tl.dot(shrunk.to(b.dtype), tl.trans(b), acc, input_precision="ieee")
    return acc


@triton.jit
def _select(projection: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr) -> tl.tensor:
    """(FIRST, SECOND, THIRD)[projection], for an index that is known only at run time."""
    return tl.where(projection == 0, FIRST, tl.where(projection == 1, SECOND, THIRD))


@triton.jit(do_not_specialize=["first_module", "page_table_stride"])
def expand(
    y: tl.tensor, low_rank: tl.tensor, first_module: int, spans: tl.tensor,
    pool: tl.tensor, page_table: tl.tensor, module_table: tl.tensor, page_table_stride: int,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, SPLIT: tl.constexpr,
    MODULES: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """SGMV expand for all projections of a fused layer: y += low_rank @ B.T, or without ADD, y = low_rank @ B.T.

    Grid: (tiles of WIDTH columns, counted through the projections, lanes).

    y:      (tokens, N0 + N1 + N2), the projections' outputs side by side; one that the layer lacks has size 0
    SPLIT:  the number of splits in `low_rank`, which are summed as they are read
    """
    TILES0: tl.constexpr = (N0 + WIDTH - 1) // WIDTH
    TILES1: tl.constexpr = (N1 + WIDTH - 1) // WIDTH
    EVEN: tl.constexpr = N0 % WIDTH + N1 % WIDTH + N2 % WIDTH == 0
    tile = tl.program_id(0)
    projection = tl.where(tile >= TILES0, 1, 0) + tl.where(tile >= TILES0 + TILES1, 1, 0)
    column_tile = tile - _select(projection, 0, TILES0, TILES0 + TILES1)
    size = _select(projection, N0, N1, N2)
    columns = column_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    y_columns = y + _select(projection, 0, N0, N0 + N1) + columns
    for span in range(tl.program_id(1), tl.load(spans), tl.num_programs(1)):
        tokens, token_mask, lora_slot = load_span(spans, span, ROWS)
        module = module_table + (lora_slot * MODULES + first_module + projection) * MODULE_WORDS
        y_ptrs = y_columns + tokens * (N0 + N1 + N2)
        mask = _activation_mask(token_mask, columns, size, EVEN)
        acc = tl.load(y_ptrs, mask, 0.0).to(tl.float32) if ADD else tl.zeros((ROWS, WIDTH), tl.float32)
        pages = page_table + lora_slot * page_table_stride
        column_tiles = (size + WIDTH - 1) // WIDTH
        acc = _add_delta(
            acc, low_rank, pool, pages, module, tokens, token_mask, projection, column_tile, column_tiles,
            SPLIT, WIDTH, PAGE_TILES, MAX_RANK,
        )  # fmt: skip
        tl.store(y_ptrs, acc.to(y.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["first_module", "page_table_stride"])
def expand_activate(
    gate_up: tl.tensor, out: tl.tensor, low_rank: tl.tensor, first_module: int, spans: tl.tensor,
    pool: tl.tensor, page_table: tl.tensor, module_table: tl.tensor, page_table_stride: int,
    N: tl.constexpr, GELU: tl.constexpr, ROWS: tl.constexpr, SPLIT: tl.constexpr,
    MODULES: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr, MAX_RANK: tl.constexpr,
) -> None:  # fmt: skip
    """SGMV expand fused with the MLP's gated activation: out = activation(gate + its delta) * (up + its delta).

    `gate_up` is the widest tensor of a layer, and in this way it is read only once.

    Grid: (tiles of WIDTH columns, lanes).

    gate_up:  (tokens, 2 * N), the base model's product, with the gate's columns first
    out:      (tokens, N)
    SPLIT:    the number of splits in `low_rank`
    """
    GATE: tl.constexpr = 0
    UP: tl.constexpr = 1
    COLUMN_TILES: tl.constexpr = (N + WIDTH - 1) // WIDTH
    column_tile = tl.program_id(0)
    columns = column_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    for span in range(tl.program_id(1), tl.load(spans), tl.num_programs(1)):
        tokens, token_mask, lora_slot = load_span(spans, span, ROWS)
        gate_module = module_table + (lora_slot * MODULES + first_module) * MODULE_WORDS
        pages = page_table + lora_slot * page_table_stride
        gate_ptrs = gate_up + tokens * 2 * N + columns
        mask = _activation_mask(token_mask, columns, N, N % WIDTH == 0)
        gate = tl.load(gate_ptrs, mask, 0.0).to(tl.float32)
        up = tl.load(gate_ptrs + N, mask, 0.0)
        gate = _add_delta(
            gate, low_rank, pool, pages, gate_module, tokens, token_mask, GATE, column_tile, COLUMN_TILES,
            SPLIT, WIDTH, PAGE_TILES, MAX_RANK,
        )  # fmt: skip
        gate = activation(gate, GELU).to(up.dtype)
        up = up.to(tl.float32)
        up_module = gate_module + MODULE_WORDS
        up = _add_delta(
            up, low_rank, pool, pages, up_module, tokens, token_mask, UP, column_tile, COLUMN_TILES,
            SPLIT, WIDTH, PAGE_TILES, MAX_RANK,
        )  # fmt: skip
        tl.store(out + tokens * N + columns, (gate * up).to(out.dtype.element_ty), mask)
