"""Register tiles: the sums of a few rows of a matrix product, as a tuple with a vector for each row.

A tile's height is part of its type, so that loops over its rows unroll and each sum has a register of its own.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lorafleet_shard.kernels.cpu import target
from lorafleet_shard.kernels.cpu.source.jit import INT64, Value, ceil_div, inline, instruction
from lorafleet_shard.kernels.cpu.source.vectors import VectorType, broadcast, join, multiply_add, read_some

ROWS = target.current().rows
PANEL = target.current().panel
Tile = Any  # for annotations


@intrinsic(prefer_literal=True)
def with_tile(typing: Any, function: Any, height: Any, most: Any, lanes: Any, arguments: Any) -> Any:
    """Calls `function(zeros, *arguments)` with a tile of this height. It is compiled for each height up to `most`."""
    tiles = [types.UniTuple(VectorType(lanes.literal_value), rows + 1) for rows in range(most.literal_value)]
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

    return types.none(function, height, most, lanes, arguments), lower


@inline
def count_tiles(rows: int) -> int:
    """`jit.share` then gives them even heights: 8 rows run faster as 4 and 4 than as 6 and 2."""
    return ceil_div(rows, ROWS)


@instruction(lambda tile, column, stride, vector: tile)
def add_outer(builder: Any, tile: Value, column: Value, stride: Value, vector: Value) -> Any:
    """tile[row] += column[row * stride] * vector: one step of a matrix product."""
    return outer_product(builder, tile.ir, column.ir, stride.ir, vector.ir)


def outer_product(builder: Any, tile: Any, column: Any, stride: Any, vector: Any) -> Any:
    """`add_outer`, for other instructions to build on."""
    sums = []
    for row, before in enumerate(cgutils.unpack_tuple(builder, tile)):
        scalar = builder.load(builder.gep(column, [builder.mul(stride, INT64(row))]))
        sums.append(multiply_add(builder, broadcast(builder, scalar, vector.type.count), vector, before))
    return cgutils.pack_array(builder, sums)


@instruction(lambda tile, other, scale: tile)
def add_scaled(builder: Any, tile: Value, other: Value, scale: Value) -> Any:
    """tile[row] += other[row] * scale."""
    rows = zip(cgutils.unpack_tuple(builder, tile.ir), cgutils.unpack_tuple(builder, other.ir), strict=True)
    return cgutils.pack_array(builder, [multiply_add(builder, added, scale.ir, before) for before, added in rows])


@instruction(lambda tile, rows, stride, count, four: tile)
def add_products(builder: Any, tile: Value, rows: Value, stride: Value, count: Value, four: Value) -> Any:
    """One step of four dot products for each row: a vector of the row, cut to `count`, times each of four joined."""
    sums = []
    for row, before in enumerate(cgutils.unpack_tuple(builder, tile.ir)):
        address = builder.gep(rows.ir, [builder.mul(stride.ir, INT64(row))])
        own = read_some(builder, address, four.type.lanes // 4, count.ir)
        sums.append(multiply_add(builder, join(builder, own, own, own, own), four.ir, before))
    return cgutils.pack_array(builder, sums)
