"""Register tiles: the accumulators of a GEMM micro-kernel, as a Numba type with a SIMD vector for each row of output.

A micro-kernel adds outer products to its tile, and touches the output in memory only at the end. `len(tile)` is its
height, and `tile[row]` is one of its vectors.

Each accumulator gets a register of its own only if the height is a compile-time constant. To Numba it is a plain value
that travels with the tile, so that Numba, which is slow, compiles a micro-kernel once. `with_tile` then inlines a copy
for each height, in which LLVM folds the constant, drops the unused rows and unrolls the loops over the others.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from lorafleet_shard.kernels.cpu import target
from lorafleet_shard.kernels.cpu.source.jit import FLOAT, INT64, Value, ceil_div, inline, instruction, overload_for
from lorafleet_shard.kernels.cpu.source.vectors import VectorType, broadcast, concat, multiply_add, read_masked

ROWS = target.current().rows  # the height of a full tile, which BLIS calls MR
PANEL = target.current().panel  # its width, which BLIS calls NR
Tile = Any  # for annotations

# The fields of a tile's LLVM struct.
HEIGHT = 0
VECTORS = 1


class TileType(types.Type):
    """The Numba type of a tile: its height, and `max_height` vectors, of which those past the height are unused."""

    def __init__(self, max_height: int, lanes: int) -> None:
        self.max_height = max_height
        self.lanes = lanes
        self.struct = ir.LiteralStructType([INT64, ir.ArrayType(ir.VectorType(FLOAT, lanes), max_height)])
        super().__init__(f"Tile({max_height}, {lanes})")


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    """Tells Numba that a `TileType` is a plain LLVM struct."""

    def __init__(self, manager: Any, kind: TileType) -> None:
        super().__init__(manager, kind, kind.struct)


@intrinsic(prefer_literal=True)
def with_tile(typing: Any, function: Any, height: Any, max_height: Any, lanes: Any, arguments: Any) -> Any:
    """Calls the micro-kernel `function(tile, *arguments)` with a tile of zeros, of shape (height, lanes).

    `height` is known only at run time. So this emits a switch, with a call for each height from 1 to `max_height`.
    That and `lanes` must be compile-time constants.
    """
    tile_type = TileType(max_height.literal_value, lanes.literal_value)
    function_signature = typing.resolve_function_type(function, (tile_type, *arguments), {})

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, height_value, _, _, argument_tuple = values
        argument_values = cgutils.unpack_tuple(builder, argument_tuple)
        emit_call = context.get_function(function, function_signature)
        end = builder.append_basic_block("end")
        switch = builder.switch(height_value, end)
        for rows in range(1, tile_type.max_height + 1):
            case = builder.append_basic_block("height")
            switch.add_case(INT64(rows), case)
            builder.position_at_end(case)
            zeros = builder.insert_value(tile_type.struct(None), INT64(rows), HEIGHT)
            emit_call(builder, [zeros, *argument_values])
            builder.branch(end)
        builder.position_at_end(end)
        return context.get_dummy_value()

    return types.none(function, height, max_height, lanes, arguments), lower


@inline
def count_tiles(rows: int) -> int:
    """How many tiles cover these rows. Split the rows evenly among them: 8 run faster as 4 and 4 than as 6 and 2."""
    return ceil_div(rows, ROWS)


@instruction(lambda tile: types.int64)
def _height(builder: Any, tile: Value) -> Any:
    return builder.extract_value(tile.ir, HEIGHT)


@instruction(lambda tile, row: VectorType(tile.lanes))
def _row(builder: Any, tile: Value, row: Value) -> Any:
    """Registers cannot be indexed, so this is a chain of selects. It folds away once the caller's loop is unrolled."""
    vector = builder.extract_value(tile.ir, [VECTORS, 0])
    for index in range(1, tile.type.max_height):
        is_wanted = builder.icmp_signed("==", row.ir, INT64(index))
        vector = builder.select(is_wanted, builder.extract_value(tile.ir, [VECTORS, index]), vector)
    return vector


overload_for(TileType, len, lambda tile: _height(tile))
overload_for(TileType, operator.getitem, lambda tile, row: _row(tile, row))


def _update_rows(builder: Any, tile: Any, update: Callable[[int, Any], Any]) -> Any:
    """Emits `if row < len(tile): tile[row] = update(row, tile[row])` for each row, and returns the new tile."""
    height = builder.extract_value(tile, HEIGHT)
    for row in range(tile.type.elements[VECTORS].count):
        old = builder.extract_value(tile, [VECTORS, row])
        old_block = builder.block
        with builder.if_then(builder.icmp_signed("<", INT64(row), height)):
            new = update(row, old)
            new_block = builder.block
        vector = builder.phi(old.type)
        vector.add_incoming(old, old_block)
        vector.add_incoming(new, new_block)
        tile = builder.insert_value(tile, vector, [VECTORS, row])
    return tile


@instruction(lambda tile, column, stride, vector: tile)
def add_outer(builder: Any, tile: Value, column: Value, stride: Value, vector: Value) -> Any:
    """A rank-1 update, the step of a micro-kernel. Returns tile[row] + column[row * stride] * vector for each row."""
    return emit_add_outer(builder, tile.ir, column.ir, stride.ir, vector.ir)


def emit_add_outer(builder: Any, tile: Any, column: Any, stride: Any, vector: Any) -> Any:
    """`add_outer` on LLVM values, for other instructions to build on."""

    def update(row: int, sums: Any) -> Any:
        scalar = builder.load(builder.gep(column, [builder.mul(stride, INT64(row))]))
        return multiply_add(builder, broadcast(builder, scalar, vector.type.count), vector, sums)

    return _update_rows(builder, tile, update)


@instruction(lambda tile, other, scale: tile)
def add_scaled(builder: Any, tile: Value, other: Value, scale: Value) -> Any:
    """Returns tile[row] + other[row] * scale for each row. `other` is a tile, and `scale` a vector."""

    def update(row: int, sums: Any) -> Any:
        return multiply_add(builder, builder.extract_value(other.ir, [VECTORS, row]), scale.ir, sums)

    return _update_rows(builder, tile.ir, update)


@instruction(lambda tile, x, stride, count, four: tile)
def add_four_products(builder: Any, tile: Value, x: Value, stride: Value, count: Value, four: Value) -> Any:
    """One step of four dot products for each row. `four` is four vectors end to end, and so is a row of the tile.

    For each row it loads one vector at x[row * stride], of at most `count` values, and multiplies all four by that.
    """

    def update(row: int, sums: Any) -> Any:
        address = builder.gep(x.ir, [builder.mul(stride.ir, INT64(row))])
        inputs = read_masked(builder, address, four.type.lanes // 4, count.ir)
        return multiply_add(builder, concat(builder, inputs, inputs, inputs, inputs), four.ir, sums)

    return _update_rows(builder, tile.ir, update)
