"""The base model's products. A tile of sums stays in registers while a panel of weights streams past it.

A panel has the weights of PANEL outputs, as (inputs, PANEL), and widens to float32 as it is read. In bfloat16,
outputs j and j + PANEL / 2 share a 32-bit word, so that a shift and a mask widen them.
"""

from typing import Any

from numba import types

from lorafleet_shard.config.quantization import RUN
from lorafleet_shard.kernels.cpu.source.floats import widen
from lorafleet_shard.kernels.cpu.source.jit import (
    FLOAT,
    INT32,
    INT64,
    Value,
    ceil_div,
    constant,
    inline,
    instruction,
    shaped,
    share,
)
from lorafleet_shard.kernels.cpu.source.pointers import (
    Floats,
    Ints,
    Stored,
    is_given,
    prefetch,
)
from lorafleet_shard.kernels.cpu.source.tiles import PANEL, ROWS, Tile, add_outer, count_tiles, with_tile
from lorafleet_shard.kernels.cpu.source.vectors import VectorType, join, load_some, read, store_some

CACHE_LINE = 64  # bytes
LEAD_BYTES = 2048  # how far ahead of the weights in use others are fetched, to cover the memory's latency
FEW_ROWS = 2  # a tile this low has too few sums to hide the latency of adding to each

Rows = tuple[Floats, int]  # a matrix: where it starts, and the distance between its rows


@inline
def matmul(
    job: int, jobs: int, x: Floats, y: Floats, tokens: int, inputs: int, outputs: int, token_blocks: int,
    panels: Stored, bias: Floats, gain: float,
) -> None:  # fmt: skip
    """y (tokens, outputs) = gain * x (tokens, inputs) @ weights.T + bias. `inputs` is a multiple of RUN."""
    first_panel, last_panel, token, count = locate_job(job, jobs, tokens, outputs, token_blocks)
    for column in range(first_panel * PANEL, last_panel * PANEL, PANEL):
        own_x = (x + token * inputs, inputs)
        own_y = (y + (token * outputs + column), outputs)
        before = (bias + column if is_given(bias) else bias, 0)
        multiply_panel(own_x, own_y, before, count, outputs - column, panels + column * inputs, inputs, gain)


@inline
def locate_job(job: int, jobs: int, tokens: int, outputs: int, token_blocks: int) -> tuple[int, int, int, int]:
    """A job has the panels from a first to a last, and one block of tokens: a first and a count."""
    panel_shares = jobs // token_blocks
    first_panel, last_panel = share(job % panel_shares, panel_shares, ceil_div(outputs, PANEL))
    first_token, last_token = share(job // panel_shares, token_blocks, tokens)
    return first_panel, last_panel, first_token, last_token - first_token


@inline
def multiply_panel(
    x: Rows, y: Rows, before: Rows, tokens: int, outputs: int, panel: Stored, inputs: int, gain: float
) -> None:
    """y = gain * x @ panel + before, where `before` may be null. No more than `outputs` columns of them are touched."""
    tiles = count_tiles(tokens)
    line = CACHE_LINE // _element_bytes(panel)
    # Every tile passes over the panel, and meanwhile fetches its share of the next. So memory never idles.
    fetch_stride = ceil_div(line, tiles)
    fetch_share = inputs * PANEL // tiles
    for tile in range(tiles):
        start, stop = share(tile, tiles, tokens)
        ahead = panel + (LEAD_BYTES // _element_bytes(panel) + (tiles - 1 + tile) * fetch_share)
        rows = (_skip(x, start), _skip(y, start), _skip(before, start))
        arguments = (rows, outputs, panel, inputs, gain, ahead, fetch_stride)
        with_tile(_multiply_tile, stop - start, ROWS, PANEL, arguments)


@inline
def _multiply_tile(
    sums: Tile, rows: tuple[Rows, Rows, Rows], outputs: int, panel: Stored, inputs: int, gain: float,
    ahead: Stored, fetch_stride: int,
) -> None:  # fmt: skip
    (x, x_stride), y, before = rows
    spare = sums
    for first in range(0, inputs, RUN):
        for _ in range(RUN * PANEL * _element_bytes(panel) // CACHE_LINE):
            prefetch(ahead)
            ahead = ahead + fetch_stride
        for index in range(RUN):
            sums = add_outer(sums, x + (first + index), x_stride, _load_weights(panel + (first + index) * PANEL))
            if len(sums) <= FEW_ROWS:  # two tiles take turns
                sums, spare = spare, sums
    for row in range(len(sums)):
        store_row(y, before, row, (sums[row] + spare[row]) * gain, outputs)


@inline
def store_row(y: Rows, before: Rows, row: int, sums: Tile, outputs: int) -> None:
    if is_given(before[0]):
        sums = sums + load_some(before[0] + row * before[1], PANEL, outputs)
    store_some(y[0] + row * y[1], sums, outputs)


@inline
def _skip(matrix: Rows, rows: int) -> Rows:
    return matrix[0] + rows * matrix[1], matrix[1]


@instruction(lambda pointer: types.int64)
def _element_bytes(builder: Any, pointer: Value) -> Any:
    return INT64(4 if pointer.type.element == "float32" else 2)


@instruction(lambda line: VectorType(PANEL))
def _load_weights(builder: Any, line: Value) -> Any:
    """Those of a panel that meet one input."""
    if line.type.element != "bfloat16":
        return widen(builder, read(builder, line.ir, line.type.stored_as, PANEL), line.type.element)
    words = read(builder, line.ir, INT32, PANEL // 2)
    both = join(builder, builder.shl(words, constant(words, 16)), builder.and_(words, constant(words, -(1 << 16))))
    return builder.bitcast(both, shaped(both, FLOAT))


@inline
def gather(job: int, jobs: int, x: Floats, arranged: Floats, tokens: int, inputs: int, order: Ints, width: int) -> None:
    """arranged (tokens, width) = x (tokens, inputs)[:, order], for weights whose columns were sorted or filled up."""
    start, stop = share(job, jobs, tokens)
    for token in range(start, stop):
        for column in range(width):
            arranged[token * width + column] = x[token * inputs + order[column]]
