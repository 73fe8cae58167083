"""The base model's GEMM, in the manner of BLIS: a micro-kernel keeps a tile of outputs in registers while a packed
panel of weights streams past it.

The weights are packed once, as the model loads. A panel holds those of PANEL consecutive outputs as (inputs, PANEL),
so the micro-kernel reads memory in order. They are float32, float16 or bfloat16, and convert to float32 in registers.
In bfloat16, outputs j and j + PANEL / 2 share a 32-bit word, so that one shift and one mask convert them.
"""

from typing import Any, NamedTuple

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
    split_evenly,
)
from lorafleet_shard.kernels.cpu.source.pointers import Floats, Ints, Stored, is_given, prefetch
from lorafleet_shard.kernels.cpu.source.tiles import PANEL, ROWS, Tile, add_outer, count_tiles, with_tile
from lorafleet_shard.kernels.cpu.source.vectors import Vector, VectorType, concat, load_masked, read, store_masked

CACHE_LINE = 64  # bytes
PREFETCH_BYTES = 2048  # how far ahead of the weights in use the prefetches run, to cover the latency of memory
FEW_ROWS = 2  # a tile this low has too few independent accumulators to hide the latency of a multiply-add


class Matrix(NamedTuple):
    """A view of a row-major float32 matrix."""

    data: Floats
    stride: int  # the elements from one row to the next; 0 repeats one row, such as a bias


@inline
def matmul(
    job: int, jobs: int, x: Floats, y: Floats, tokens: int, inputs: int, outputs: int, token_blocks: int,
    panels: Stored, bias: Floats, scale: float,
) -> None:  # fmt: skip
    """y = scale * x @ weights.T + bias. A job computes a range of panels for one block of tokens.

    x             (tokens, inputs), where `inputs` is a multiple of RUN
    y             (tokens, outputs)
    token_blocks  how many blocks the tokens are cut into; it divides `jobs`
    panels        (ceil(outputs / PANEL), inputs, PANEL): the packed weights
    bias          (outputs,), or null
    scale         undoes the power of two by which packing moved the weights into float16's range
    """
    first_panel, stop_panel, first_token, token_count = locate_job(job, jobs, tokens, outputs, token_blocks)
    for column in range(first_panel * PANEL, stop_panel * PANEL, PANEL):
        x_block = Matrix(x + first_token * inputs, inputs)
        y_block = Matrix(y + (first_token * outputs + column), outputs)
        addend = Matrix(bias + column if is_given(bias) else bias, 0)
        multiply_panel(x_block, y_block, addend, token_count, outputs - column, panels + column * inputs, inputs, scale)


@inline
def locate_job(job: int, jobs: int, tokens: int, outputs: int, token_blocks: int) -> tuple[int, int, int, int]:
    """A job's part of the output: the start and the stop of its panels, its first token, and its number of tokens."""
    jobs_per_block = jobs // token_blocks
    first_panel, stop_panel = split_evenly(job % jobs_per_block, jobs_per_block, ceil_div(outputs, PANEL))
    first_token, stop_token = split_evenly(job // jobs_per_block, token_blocks, tokens)
    return first_panel, stop_panel, first_token, stop_token - first_token


@inline
def multiply_panel(
    x: Matrix, y: Matrix, addend: Matrix, tokens: int, outputs: int, panel: Stored, inputs: int, scale: float
) -> None:
    """y (tokens, PANEL) = scale * x (tokens, inputs) @ panel (inputs, PANEL) + addend, a tile of tokens at a time.

    `addend.data` may be null. At most `outputs` columns of it and of y are touched, as the last panel may be padded.
    """
    tiles = count_tiles(tokens)
    line_elements = CACHE_LINE // _element_bytes(panel)
    # Only the first tile reads the panel from memory; the others find it in the cache. So that memory does not idle
    # meanwhile, each tile prefetches an equal share of the next panel.
    prefetch_stride = ceil_div(line_elements, tiles)
    prefetch_share = inputs * PANEL // tiles
    for tile in range(tiles):
        start, stop = split_evenly(tile, tiles, tokens)
        ahead = panel + (PREFETCH_BYTES // _element_bytes(panel) + (tiles - 1 + tile) * prefetch_share)
        x_tile = _skip_rows(x, start)
        y_tile = _skip_rows(y, start)
        addend_tile = _skip_rows(addend, start)
        arguments = (x_tile, y_tile, addend_tile, outputs, panel, inputs, scale, ahead, prefetch_stride)
        with_tile(_micro_kernel, stop - start, ROWS, PANEL, arguments)


@inline
def _micro_kernel(
    sums: Tile, x: Matrix, y: Matrix, addend: Matrix, outputs: int, panel: Stored, inputs: int, scale: float,
    ahead: Stored, prefetch_stride: int,
) -> None:  # fmt: skip
    """`multiply_panel` for one tile of tokens: a rank-1 update for each input, unrolled RUN times."""
    other_sums = sums
    for first in range(0, inputs, RUN):
        for _ in range(RUN * PANEL * _element_bytes(panel) // CACHE_LINE):
            prefetch(ahead)
            ahead = ahead + prefetch_stride
        for index in range(RUN):
            column = x.data + (first + index)
            weights = _load_weights(panel + (first + index) * PANEL)
            sums = add_outer(sums, column, x.stride, weights)
            if len(sums) <= FEW_ROWS:  # two sets of accumulators take turns, which halves the dependency chain
                sums, other_sums = other_sums, sums
    for row in range(len(sums)):
        store_row(y, addend, row, (sums[row] + other_sums[row]) * scale, outputs)


@inline
def store_row(y: Matrix, addend: Matrix, row: int, sums: Vector, outputs: int) -> None:
    """The micro-kernel's epilogue: y[row] = sums + addend[row], in at most `outputs` columns."""
    if is_given(addend.data):
        sums = sums + load_masked(addend.data + row * addend.stride, PANEL, outputs)
    store_masked(y.data + row * y.stride, sums, outputs)


@inline
def _skip_rows(matrix: Matrix, rows: int) -> Matrix:
    """matrix[rows:]."""
    return Matrix(matrix.data + rows * matrix.stride, matrix.stride)


@instruction(lambda pointer: types.int64)
def _element_bytes(builder: Any, pointer: Value) -> Any:
    return INT64(4 if pointer.type.dtype == "float32" else 2)


@instruction(lambda row: VectorType(PANEL))
def _load_weights(builder: Any, row: Value) -> Any:
    """Loads one row of a panel as float32: the PANEL weights that multiply one input."""
    if row.type.dtype != "bfloat16":
        return widen(builder, read(builder, row.ir, row.type.stored_as, PANEL), row.type.dtype)
    words = read(builder, row.ir, INT32, PANEL // 2)
    low_halves = builder.shl(words, constant(words, 16))
    high_halves = builder.and_(words, constant(words, ~0xFFFF))
    bits = concat(builder, low_halves, high_halves)
    return builder.bitcast(bits, shaped(bits, FLOAT))


@inline
def gather(job: int, jobs: int, x: Floats, out: Floats, tokens: int, inputs: int, order: Ints, width: int) -> None:
    """out = x[:, order], for weights whose columns were sorted (GPTQ's act-order) or padded. A job has some tokens.

    x      (tokens, inputs)
    out    (tokens, width)
    order  (width,): the input that each column of the packed weights multiplies
    """
    start, stop = split_evenly(job, jobs, tokens)
    for token in range(start, stop):
        for column in range(width):
            out[token * width + column] = x[token * inputs + order[column]]
