"""SIMD vectors of float32, of any width. LLVM spreads each over as many of the target's registers as it needs.

The operators + - * / work lane by lane, and a scalar on the right stands for itself in every lane.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from lorafleet_shard.kernels.cpu import target
from lorafleet_shard.kernels.cpu.source.floats import as_float32, widen
from lorafleet_shard.kernels.cpu.source.jit import (
    FLOAT,
    INT32,
    INT64,
    Value,
    call,
    constant,
    inline,
    instruction,
    shaped,
)

LANES = target.current().lanes
Vector = Any  # for annotations

LOG2_E = math.log2(math.e)
LN2_HIGH = 0.693359375  # has so few bits that its multiples are exact
LN2_LOW = math.log(2) - LN2_HIGH
ROUNDER = 1.5 * 2**23  # a float32 this large has no fraction, so adding it rounds to a whole number
ROUNDER_BITS = 0x4B400000
LEAST_EXPONENT = -87.0  # of e, within the normal float32 numbers
MOST_EXPONENT = 88.0


class VectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(FLOAT, kind.lanes))


# What instructions are built from.


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Picks lanes, counted through both vectors."""
    indexes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indexes))(indexes))


def join(builder: Any, *vectors: Any) -> Any:
    """A power of two of vectors, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first = join(builder, *vectors[:half])
    second = join(builder, *vectors[half:])
    return shuffle(builder, first, second, range(2 * first.type.count))


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, INT32(0))
    return shuffle(builder, one, one, [0] * lanes)


def multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{first.type.count}f32", first.type, first, second, addend)


def read(builder: Any, address: Any, element: Any, lanes: int) -> Any:
    return builder.load(builder.bitcast(address, ir.VectorType(element, lanes).as_pointer()), align=1)


def read_some(builder: Any, address: Any, lanes: int, count: Any) -> Any:
    """The first `count` float32 values, and zeros after them. A whole vector costs one branch more than `read`."""
    kind = ir.VectorType(FLOAT, lanes)
    with builder.if_else(builder.icmp_signed(">=", count, INT64(lanes)), likely=True) as (whole, part):
        with whole:
            full = read(builder, address, FLOAT, lanes)
            full_block = builder.block
        with part:
            mask = _lanes_below(builder, count, lanes)
            masked = call(builder, f"llvm.masked.load.v{lanes}f32.p0", kind, address, INT32(4), mask, kind(None))
            masked_block = builder.block
    result = builder.phi(kind)
    result.add_incoming(full, full_block)
    result.add_incoming(masked, masked_block)
    return result


def _lanes_below(builder: Any, count: Any, lanes: int) -> Any:
    numbers = ir.VectorType(INT32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, broadcast(builder, builder.trunc(count, INT32), lanes))


def _spread(builder: Any, value: Value, lanes: int) -> Any:
    return value.ir if isinstance(value.type, VectorType) else broadcast(builder, as_float32(builder, value), lanes)


# What kernels call. A number of lanes must be a constant.


@instruction(lambda value, lanes: VectorType(lanes.literal_value))
def splat(builder: Any, value: Value, lanes: Value) -> Any:
    return _spread(builder, value, lanes.type.literal_value)


@instruction(lambda pointer, lanes: VectorType(lanes.literal_value))
def load(builder: Any, pointer: Value, lanes: Value) -> Any:
    """From floats of any width."""
    stored = read(builder, pointer.ir, pointer.type.stored_as, lanes.type.literal_value)
    return widen(builder, stored, pointer.type.element)


@instruction(lambda pointer, lanes, count: VectorType(lanes.literal_value))
def load_some(builder: Any, pointer: Value, lanes: Value, count: Value) -> Any:
    """From float32. No more than `count` values are read, and the other lanes are zero."""
    return read_some(builder, pointer.ir, lanes.type.literal_value, count.ir)


@instruction(lambda pointer, vector: types.none)
def store(builder: Any, pointer: Value, vector: Value) -> None:
    builder.store(vector.ir, builder.bitcast(pointer.ir, vector.ir.type.as_pointer()), align=4)


@instruction(lambda pointer, vector, count: types.none)
def store_some(builder: Any, pointer: Value, vector: Value, count: Value) -> None:
    """No more than `count` values are written. Masked stores are slow on some processors, hence the branch."""
    lanes = vector.type.lanes
    with builder.if_else(builder.icmp_signed(">=", count.ir, INT64(lanes)), likely=True) as (whole, part):
        with whole:
            builder.store(vector.ir, builder.bitcast(pointer.ir, vector.ir.type.as_pointer()), align=4)
        with part:
            mask = _lanes_below(builder, count.ir, lanes)
            call(builder, f"llvm.masked.store.v{lanes}f32.p0", ir.VoidType(), vector.ir, pointer.ir, INT32(4), mask)


@instruction(lambda a, b, c, d: VectorType(4 * a.lanes))
def join_four(builder: Any, a: Value, b: Value, c: Value, d: Value) -> Any:
    return join(builder, a.ir, b.ir, c.ir, d.ir)


@instruction(lambda vector: VectorType(4))
def total_quarters(builder: Any, vector: Value) -> Any:
    """The sum of each of the four vectors that were joined. Neighbours are added until four lanes are left."""
    sums = vector.ir
    while (lanes := sums.type.count) > 4:
        even, odd = (shuffle(builder, sums, sums, range(first, lanes, 2)) for first in (0, 1))
        sums = builder.fadd(even, odd)
    return sums


@instruction(lambda vector: types.float32)
def total(builder: Any, vector: Value) -> Any:
    name = f"llvm.vector.reduce.fadd.v{vector.type.lanes}f32"
    return call(builder, name, FLOAT, FLOAT(0), vector.ir, fastmath=("reassoc", "nsz"))


@instruction(lambda first, second: first)
def maximum(builder: Any, first: Value, second: Value) -> Any:
    """NaN in the first is passed over."""
    return builder.select(builder.fcmp_ordered(">", first.ir, second.ir), first.ir, second.ir)


@instruction(lambda vector: types.float32)
def largest(builder: Any, vector: Value) -> Any:
    """Of a vector that holds no NaN."""
    return call(builder, f"llvm.vector.reduce.fmax.v{vector.type.lanes}f32", FLOAT, vector.ir, fastmath=("nnan",))


@instruction(lambda vector, start, stop, other: vector)
def keep_lanes(builder: Any, vector: Value, start: Value, stop: Value, other: Value) -> Any:
    """Lanes outside of start to stop become `other`."""
    lanes = vector.type.lanes
    inside = builder.and_(builder.not_(_lanes_below(builder, start.ir, lanes)), _lanes_below(builder, stop.ir, lanes))
    return builder.select(inside, vector.ir, _spread(builder, other, lanes))


@instruction(lambda vector: vector)
def exp(builder: Any, vector: Value) -> Any:
    """e^x = 2^n * e^r, with n whole and r within ln(2) / 2, where Taylor's series to r^7 is exact to float32.

    It is 0 below LEAST_EXPONENT, stays finite above MOST_EXPONENT, and keeps NaN.
    """
    x = vector.ir
    too_large = builder.fcmp_ordered(">", x, constant(x, MOST_EXPONENT))
    x = builder.select(too_large, constant(x, MOST_EXPONENT), x)
    rounded = multiply_add(builder, x, constant(x, LOG2_E), constant(x, ROUNDER))  # its low bits are n
    # Taken away as an integer. As a float, LLVM may cancel it against the addition, and so undo the rounding.
    bits = builder.bitcast(rounded, shaped(x, INT32))
    whole = builder.sub(bits, constant(bits, ROUNDER_BITS))
    n = builder.sitofp(whole, x.type)
    r = multiply_add(builder, n, constant(x, -LN2_HIGH), x)
    r = multiply_add(builder, n, constant(x, -LN2_LOW), r)
    series = constant(x, 1 / math.factorial(7))
    for power in reversed(range(7)):
        series = multiply_add(builder, series, r, constant(x, 1 / math.factorial(power)))
    two_to_n = builder.bitcast(builder.shl(builder.add(whole, constant(bits, 127)), constant(bits, 23)), x.type)
    too_small = builder.fcmp_ordered("<", x, constant(x, LEAST_EXPONENT))
    return builder.select(too_small, constant(x, 0.0), builder.fmul(series, two_to_n))


def _vector_operator(operation: Any, opcode: str) -> None:
    @instruction(lambda left, right: left)
    def apply(builder: Any, left: Value, right: Value) -> Any:
        return getattr(builder, opcode)(left.ir, _spread(builder, right, left.type.lanes), flags=("contract",))

    def choose(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if isinstance(left, VectorType) else None

    overload(operation, jit_options={"forceinline": True}, strict=False)(choose)


_vector_operator(operator.add, "fadd")
_vector_operator(operator.sub, "fsub")
_vector_operator(operator.mul, "fmul")
_vector_operator(operator.truediv, "fdiv")


@inline
def times_sigmoid(value: Vector, x: Vector) -> Vector:
    """value * sigmoid(x)."""
    return value / (exp(x * -1.0) + 1.0)
