"""A mixture of experts: routing, a grouped GEMM with LoRA, and the weighted sum of the experts' outputs.

A pair is a token with one of its experts. `sort_pairs` orders the pairs by expert, and all that follows has a row for
each pair in that order. The work lists are made on the device, so the host never learns what the router chose. Programs
append to them in any order, on which no result depends.

The kernels share these arguments, all int32:

expert_ids:  (pairs,), token by token
pair_rows:   (pairs,), each pair's row
row_tokens:  (pairs,), each row's token
counts:      (2,), the entries in `blocks` and in `spans`
blocks:      (most blocks, BLOCK_WORDS). A block is up to ROWS consecutive rows of one expert, for the base model's GEMM
spans:       (pairs, SPAN_WORDS). A span is the rows of one adapter among up to SPAN_ROWS of a block, for LoRA
"""

import triton
import triton.language as tl

from lorafleet_shard.kernels.triton.lora import (
    MODULE_FIRST_A_TILE,
    MODULE_FIRST_B_TILE,
    MODULE_RANK_BLOCKS,
    MODULE_WORDS,
    RANK,
    load_tile,
)
from lorafleet_shard.kernels.triton.pointwise import load_with_delta
from lorafleet_shard.kernels.triton.quantized import unpack_tile

NUM_BLOCKS = tl.constexpr(0)
NUM_SPANS = tl.constexpr(1)
# The fields of a block, and of a span, which has one more.
FIRST_ROW = tl.constexpr(0)
NUM_ROWS = tl.constexpr(1)
EXPERT = tl.constexpr(2)
BLOCK_WORDS = tl.constexpr(3)
LORA_SLOT = tl.constexpr(3)
SPAN_WORDS = tl.constexpr(4)

SPAN_ROWS = tl.constexpr(16)
LAST_CHOICE = tl.constexpr(-1e30)  # stands for NaN, so that even a broken token gets experts that exist
TAKEN = tl.constexpr(float("-inf"))


@triton.jit
def _first_highest(values: tl.tensor, indexes: tl.tensor) -> tl.tensor:
    """The lowest of `indexes` at which the values are highest."""
    return tl.min(tl.where(values == tl.max(values), indexes, values.shape[0]))


@triton.jit
def _keep_best_groups(choices: tl.tensor, groups: tl.tensor, GROUPS: tl.constexpr, TOP: tl.constexpr) -> tl.tensor:
    """Ranks the groups by the sum of their best two experts, and puts the experts of all but the top ones last."""
    experts = tl.arange(0, choices.shape[0])
    group_scores = tl.full(choices.shape, TAKEN, tl.float32)  # of each expert's group
    for group in range(GROUPS):
        members = tl.where(groups == group, choices, TAKEN)
        others = tl.where(experts == _first_highest(members, experts), TAKEN, members)
        group_scores = tl.where(groups == group, tl.max(members) + tl.max(others), group_scores)
    for _ in range(TOP):
        group_scores = tl.where(groups == _first_highest(group_scores, groups), TAKEN, group_scores)
    return tl.where(group_scores == TAKEN, choices, LAST_CHOICE)


@triton.jit
def route(
    logits: tl.tensor, delta: tl.tensor, expert_ids: tl.tensor, weights: tl.tensor, counts: tl.tensor,
    choice_bias: tl.tensor, expert_scales: tl.tensor, scale: float,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Chooses each token's experts, as a `RouterConfig` says, and empties the work lists.

    Grid: (tokens,).

    logits, delta:               (tokens, EXPERTS); `delta` is their LoRA term, or None
    weights:                     (pairs,) float32
    choice_bias, expert_scales:  (EXPERTS,) float32, or None
    """
    token = tl.program_id(0)
    tl.store(counts + tl.arange(0, 2), 0, token == 0)
    experts = tl.arange(0, PADDED_EXPERTS)
    exists = experts < EXPERTS
    choices = tl.where(exists, load_with_delta(logits, delta, token * EXPERTS + experts, exists), TAKEN)
    if SIGMOID:
        scores = tl.sigmoid(choices)
        choices = scores
    else:
        scores = tl.exp(choices - tl.max(choices))
        scores /= tl.sum(scores)
    if choice_bias is not None:
        choices += tl.load(choice_bias + experts, exists, 0.0)
    choices = tl.where(exists, tl.where(choices > LAST_CHOICE, choices, LAST_CHOICE), TAKEN)
    if TOP_GROUPS < GROUPS:
        choices = _keep_best_groups(choices, experts // (EXPERTS // GROUPS), GROUPS, TOP_GROUPS)

    places = tl.full((PADDED_EXPERTS,), TOP_K, tl.int32)  # each expert's place among the token's pairs
    for place in range(TOP_K):
        is_best = experts == _first_highest(choices, experts)
        places = tl.where(is_best, place, places)
        choices = tl.where(is_best, TAKEN, choices)
    is_chosen = places < TOP_K
    if NORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    if expert_scales is not None:
        scores *= tl.load(expert_scales + experts, exists, 0.0)
    tl.store(expert_ids + token * TOP_K + places, experts, is_chosen)
    tl.store(weights + token * TOP_K + places, scores * scale, is_chosen)


@triton.jit(do_not_specialize=["num_pairs", "block_rows"])
def sort_pairs(
    expert_ids: tl.tensor, pair_rows: tl.tensor, row_tokens: tl.tensor, counts: tl.tensor, blocks: tl.tensor,
    num_pairs: int, block_rows: int, TOP_K: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A stable counting sort, so an expert's tokens of one adapter stay together. It also lists the blocks.

    Grid: (experts,). Each program reads all pairs twice: to count those of earlier experts, and to place its own.
    """
    expert = tl.program_id(0)
    earlier = tl.zeros((TILE,), tl.int32)
    for first in range(0, num_pairs, TILE):
        pairs = first + tl.arange(0, TILE)
        exists = pairs < num_pairs
        earlier += (exists & (tl.load(expert_ids + pairs, exists, 0) < expert)).to(tl.int32)
    first_row = tl.sum(earlier)
    stop_row = first_row
    for first in range(0, num_pairs, TILE):
        pairs = first + tl.arange(0, TILE)
        is_own = tl.load(expert_ids + pairs, pairs < num_pairs, -1) == expert
        rows = stop_row + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(pair_rows + pairs, rows, is_own)
        tl.store(row_tokens + rows, pairs // TOP_K, is_own)
        stop_row += tl.sum(is_own.to(tl.int32))
    num_blocks = (stop_row - first_row + block_rows - 1) // block_rows
    first_block = tl.atomic_add(counts + NUM_BLOCKS, num_blocks)
    for index in range(num_blocks):
        block = blocks + BLOCK_WORDS * (first_block + index)
        row = first_row + index * block_rows
        tl.store(block + FIRST_ROW, row)
        tl.store(block + NUM_ROWS, tl.minimum(block_rows, stop_row - row))
        tl.store(block + EXPERT, expert)


@triton.jit(do_not_specialize=["first_module"])
def list_spans(
    row_tokens: tl.tensor, counts: tl.tensor, blocks: tl.tensor, spans: tl.tensor, lora_slots: tl.tensor,
    module_table: tl.tensor, first_module: int, PROJECTIONS: tl.constexpr, MODULES: tl.constexpr,
) -> None:  # fmt: skip
    """Lists a span for each adapter among SPAN_ROWS rows, if it has LoRA on any of the experts' PROJECTIONS.

    Grid: (most blocks, ROWS / SPAN_ROWS).
    """
    if tl.program_id(0) >= tl.load(counts + NUM_BLOCKS):
        return
    block = blocks + BLOCK_WORDS * tl.program_id(0)
    first_row = tl.load(block + FIRST_ROW) + tl.program_id(1) * SPAN_ROWS
    num_rows = tl.load(block + NUM_ROWS) - tl.program_id(1) * SPAN_ROWS
    offsets = tl.arange(0, SPAN_ROWS)
    exists = offsets < num_rows
    slots = tl.load(lora_slots + tl.load(row_tokens + first_row + offsets, exists, 0), exists, 0)
    rank_blocks = tl.zeros((SPAN_ROWS,), tl.int32)
    for projection in tl.static_range(PROJECTIONS):
        rank_blocks += tl.load(
            module_table + (slots * MODULES + first_module + projection) * MODULE_WORDS + MODULE_RANK_BLOCKS
        )
    # The first row of each adapter stands for all of them.
    first_offsets = tl.min(tl.where(slots[:, None] == slots[None, :], offsets[None, :], SPAN_ROWS), 1)
    is_listed = (first_offsets == offsets) & (rank_blocks > 0)
    first_span = tl.atomic_add(counts + NUM_SPANS, tl.sum(is_listed.to(tl.int32)))
    span = spans + SPAN_WORDS * (first_span + tl.cumsum(is_listed.to(tl.int32), 0) - 1)
    tl.store(span + FIRST_ROW, first_row, is_listed)
    tl.store(span + NUM_ROWS, num_rows, is_listed)
    tl.store(span + EXPERT, tl.load(block + EXPERT), is_listed)
    tl.store(span + LORA_SLOT, slots, is_listed)


@triton.jit
def grouped_matmul(
    x: tl.tensor, y: tl.tensor, bias: tl.tensor, row_tokens: tl.tensor, counts: tl.tensor, blocks: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, codebook: tl.tensor, chunk_groups: tl.tensor,
    K: tl.constexpr, GROUPS: tl.constexpr, CODE_BITS: tl.constexpr, CHUNK: tl.constexpr,
    N: tl.constexpr, EXPERT_ROWS: tl.constexpr, GATHER: tl.constexpr,
    ROWS: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """y = x @ weight.T + bias for each block, with its expert's part of the weight and of the bias.

    Grid: (most blocks * tiles of TILE_N outputs,).

    x:       (pairs, K), or with GATHER (tokens, K)
    y:       (pairs, N)
    weight:  (experts * EXPERT_ROWS, K). With `scales`, it is codes, and the arguments up to CHUNK are `quantized`'s
    """
    TILES: tl.constexpr = (N + TILE_N - 1) // TILE_N
    if tl.program_id(0) // TILES >= tl.load(counts + NUM_BLOCKS):
        return
    block = blocks + BLOCK_WORDS * (tl.program_id(0) // TILES)
    offsets = tl.arange(0, ROWS)[None, :]
    num_rows = tl.load(block + NUM_ROWS)
    # Rows and outputs past the last read that one again, so the loads need no mask for them.
    rows = tl.load(block + FIRST_ROW) + tl.minimum(offsets, num_rows - 1)
    x_rows = x + (tl.load(row_tokens + rows) if GATHER else rows).to(tl.int64) * K
    outputs = tl.program_id(0) % TILES * TILE_N + tl.arange(0, TILE_N)
    weight_rows = tl.load(block + EXPERT) * EXPERT_ROWS + tl.minimum(outputs, N - 1)
    acc = tl.zeros((TILE_N, ROWS), tl.float32)
    for first_column in range(0, K, TILE_K):
        columns = first_column + tl.arange(0, TILE_K)
        if scales is None:
            tile = tl.load(weight + weight_rows[:, None].to(tl.int64) * K + columns[None, :], columns[None, :] < K, 0.0)
        else:
            values, scale = unpack_tile(
                weight, scales, zeros, codebook, chunk_groups, weight_rows, first_column,
                K, GROUPS, CODE_BITS, CHUNK, TILE_K,
            )  # fmt: skip
            tile = tl.reshape((values * scale[:, :, None]).to(x.dtype.element_ty), (TILE_N, TILE_K))
        inputs = tl.load(x_rows + columns[:, None], columns[:, None] < K, 0.0)
        acc = tl.dot(tile, inputs, acc, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + weight_rows)[:, None]
    mask = (offsets < num_rows) & (outputs[:, None] < N)
    tl.store(y + rows.to(tl.int64) * N + outputs[:, None], acc.to(y.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["first_module", "page_table_stride"])
def add_expert_lora(
    x: tl.tensor, y: tl.tensor, row_tokens: tl.tensor, counts: tl.tensor, spans: tl.tensor, lora_slots: tl.tensor,
    first_module: int, pool: tl.tensor, page_table: tl.tensor, module_table: tl.tensor, page_table_stride: int,
    K: tl.constexpr, N: tl.constexpr, PROJECTIONS: tl.constexpr, GATHER: tl.constexpr,
    MODULES: tl.constexpr, WIDTH: tl.constexpr, PAGE_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """SGMV shrink and expand, fused: y += x @ A.T @ B.T. An expert's tiles follow those of the one before it.

    Grid: (PROJECTIONS, lanes). The lanes take the spans in turn. The pool's arguments are those of `lora`.

    x:  (pairs, K), or with GATHER (tokens, K)
    y:  (pairs, PROJECTIONS * N)
    """
    A_COLUMNS: tl.constexpr = (K + WIDTH - 1) // WIDTH
    B_COLUMNS: tl.constexpr = (N + WIDTH - 1) // WIDTH
    projection = tl.program_id(0)
    offsets = tl.arange(0, SPAN_ROWS)[:, None]
    for index in range(tl.program_id(1), tl.load(counts + NUM_SPANS), tl.num_programs(1)):
        span = spans + SPAN_WORDS * index
        slot = tl.load(span + LORA_SLOT)
        rows = tl.load(span + FIRST_ROW) + offsets
        exists = offsets < tl.load(span + NUM_ROWS)
        tokens = tl.load(row_tokens + rows, exists, 0)
        is_own = tl.load(lora_slots + tokens, exists, 0) == slot
        x_rows = x + (tokens if GATHER else rows).to(tl.int64) * K
        y_rows = y + (rows.to(tl.int64) * PROJECTIONS + projection) * N
        module = module_table + (slot * MODULES + first_module + projection) * MODULE_WORDS
        rank_blocks = tl.load(module + MODULE_RANK_BLOCKS)
        first_rank_block = tl.load(span + EXPERT) * rank_blocks
        pages = page_table + slot.to(tl.int64) * page_table_stride
        for rank_block in range(first_rank_block, first_rank_block + rank_blocks):
            first_a_tile = tl.load(module + MODULE_FIRST_A_TILE) + rank_block * A_COLUMNS
            first_b_tile = tl.load(module + MODULE_FIRST_B_TILE) + rank_block * B_COLUMNS
            low_rank = tl.zeros((SPAN_ROWS, RANK), tl.float32)
            for column_tile in range(A_COLUMNS):
                columns = column_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
                a = load_tile(pool, pages, first_a_tile + column_tile, RANK, WIDTH, PAGE_TILES)
                inputs = tl.load(x_rows + columns, is_own & (columns < K), 0.0)
                low_rank = tl.dot(inputs, tl.trans(a), low_rank, input_precision="ieee")
            for column_tile in range(B_COLUMNS):
                columns = column_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
                b = load_tile(pool, pages, first_b_tile + column_tile, WIDTH, RANK, PAGE_TILES)
                mask = is_own & (columns < N)
                acc = tl.load(y_rows + columns, mask, 0.0).to(tl.float32)
                acc = tl.dot(low_rank.to(b.dtype), tl.trans(b), acc, input_precision="ieee")
                tl.store(y_rows + columns, acc.to(y.dtype.element_ty), mask)
            tl.debug_barrier()  # the next rank block reads what other threads have just written


@triton.jit
def activate_clamped(
    gate_up: tl.tensor, out: tl.tensor, alpha: float, limit: float, N: tl.constexpr, TILE: tl.constexpr
) -> None:
    """`Activation.CLAMPED`, from (pairs, 2 * N) to (pairs, N). It keeps any NaN. Grid: (pairs, tiles of TILE)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(gate_up + row * 2 * N + columns, columns < N, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * N + N + columns, columns < N, 0.0).to(tl.float32)
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    result = gate * tl.sigmoid(alpha * gate) * (up + 1)
    tl.store(out + row * N + columns, result.to(out.dtype.element_ty), columns < N)


@triton.jit
def combine(
    y: tl.tensor, out: tl.tensor, pair_rows: tl.tensor, weights: tl.tensor,
    shared: tl.tensor, shared_delta: tl.tensor, gate: tl.tensor, gate_delta: tl.tensor,
    N: tl.constexpr, TOP_K: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """out = the weighted sum of each token's rows of y, plus sigmoid(gate) * shared.

    Grid: (tokens, tiles of TILE columns).

    out:     (tokens, N)
    shared:  (tokens, N), or None
    gate:    (tokens,), or None for a factor of 1
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < N
    total = tl.zeros((TILE,), tl.float32)
    if shared is not None:
        total = load_with_delta(shared, shared_delta, token * N + columns, mask)
    if gate is not None:
        total *= tl.sigmoid(load_with_delta(gate, gate_delta, token, True))
    for place in tl.static_range(TOP_K):
        row = tl.load(pair_rows + token * TOP_K + place).to(tl.int64)
        total += tl.load(y + row * N + columns, mask, 0.0).to(tl.float32) * tl.load(weights + token * TOP_K + place)
    tl.store(out + token * N + columns, total.to(out.dtype.element_ty), mask)
