"""Register tiles: the accumulators of a GEMM micro-kernel, as a tuple with one SIMD vector for each row of the output.

A micro-kernel adds outer products to its tile, and touches the output in memory only at the end. A tile's height is
part of its type, so that loops over its rows unroll and each accumulator has a register of its own.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lorafleet_shard.kernels.cpu import target
from lorafleet_shard.kernels.cpu.source.jit import INT64, Value, ceil_div, inline, instruction
from lorafleet_shard.kernels.cpu.source.vectors import VectorType, broadcast, concat, multiply_add, read_masked

ROWS = target.current().rows  # the height of a full tile, which BLIS calls MR
PANEL = target.current().panel  # its width, which BLIS calls NR
Tile = Any  # for annotations


@intrinsic(prefer_literal=True)
def with_tile(typing: Any, function: Any, height: Any, max_height: Any, lanes: Any, arguments: Any) -> Any:
    """Calls the micro-kernel `function(tile, *arguments)` with a tile of zeros, of shape (height, lanes).

    `height` is known only at run time. So this emits a switch, with a copy of the micro-kernel for each height from 1
    to `max_height`. That and `lanes` must be compile-time constants.
    """
    tiles = [types.UniTuple(VectorType(lanes.literal_value), rows + 1) for rows in range(max_height.literal_value)]
    variants = [typing.resolve_function_type(function, (tile, *arguments), {}) for tile in tiles]

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rest = cgutils.unpack_tuple(builder, values[-1])
        end = builder.append_basic_block("end")
        switch = builder.switch(values[1], end)
        for tile, variant in zip(tiles, variants, strict=True):
            case = builder.append_basic_block("height")
            switch.add_case(INT64(tile.count), case)
            builder.position_at_end(case)
            context.get_function(function, variant)(builder, [context.get_constant_null(tile), *rest])
            builder.branch(end)
        builder.position_at_end(end)
        return context.get_dummy_value()

    return types.none(function, height, max_height, lanes, arguments), lower


@inline
def count_tiles(rows: int) -> int:
    """How many tiles cover these rows. Split the rows evenly among them: 8 run faster as 4 and 4 than as 6 and 2."""
    return ceil_div(rows, ROWS)


@instruction(lambda tile, column, stride, vector: tile)
def add_outer(builder: Any, tile: Value, column: Value, stride: Value, vector: Value) -> Any:
    """A rank-1 update, the step of a micro-kernel. Returns tile[row] + column[row * stride] * vector for each row."""
    return emit_add_outer(builder, tile.ir, column.ir, stride.ir, vector.ir)


def emit_add_outer(builder: Any, tile: Any, column: Any, stride: Any, vector: Any) -> Any:
    """`add_outer` on LLVM values, for other instructions to build on."""
    sums = []
    for row, before in enumerate(cgutils.unpack_tuple(builder, tile)):
        scalar = builder.load(builder.gep(column, [builder.mul(stride, INT64(row))]))
        sums.append(multiply_add(builder, broadcast(builder, scalar, vector.type.count), vector, before))
    return cgutils.pack_array(builder, sums)


@instruction(lambda tile, other, scale: tile)
def add_scaled(builder: Any, tile: Value, other: Value, scale: Value) -> Any:
    """Returns tile[row] + other[row] * scale for each row. `other` is a tile, and `scale` a vector."""
    rows = zip(cgutils.unpack_tuple(builder, tile.ir), cgutils.unpack_tuple(builder, other.ir), strict=True)
    return cgutils.pack_array(builder, [multiply_add(builder, added, scale.ir, before) for before, added in rows])


@instruction(lambda tile, x, stride, count, four: tile)
def add_four_products(builder: Any, tile: Value, x: Value, stride: Value, count: Value, four: Value) -> Any:
    """One step of four dot products for each row. `four` is four vectors end to end, and so is a row of the tile.

    For each row it loads one vector at x[row * stride], of at most `count` values, and multiplies all four by that.
    """
    sums = []
    for row, before in enumerate(cgutils.unpack_tuple(builder, tile.ir)):
        address = builder.gep(x.ir, [builder.mul(stride.ir, INT64(row))])
        inputs = read_masked(builder, address, four.type.lanes // 4, count.ir)
        sums.append(multiply_add(builder, concat(builder, inputs, inputs, inputs, inputs), four.ir, before))
    return cgutils.pack_array(builder, sums)
