"""SIMD vectors of float32, as a Numba type. One may have any number of lanes: LLVM splits it over enough registers.

The operators + - * / work lane by lane, and broadcast a scalar on their right.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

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
    overload_for,
    shaped,
)

LANES = target.current().lanes  # the float32 values in one register
Vector = Any  # for annotations

# The constants of `exp`.
LOG2_E = math.log2(math.e)
LN2_HIGH = 0.693359375  # ln(2), cut to so few bits that its multiples are exact
LN2_LOW = math.log(2) - LN2_HIGH
ROUNDER = 1.5 * 2**23  # a float32 this large has no fraction, so adding it rounds to a whole number
ROUNDER_BITS = 0x4B400000
MIN_EXPONENT = -87.0  # between these two, e^x is a normal float32
MAX_EXPONENT = 88.0


class VectorType(types.Type):
    """The Numba type of a vector of float32."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    """Tells Numba that a `VectorType` is a plain LLVM vector."""

    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(FLOAT, kind.lanes))


# These emit IR from LLVM values. Instructions call them, and kernels cannot.


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """LLVM's `shufflevector`: picks these lanes out of the two vectors laid end to end."""
    indexes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indexes))(indexes))


def concat(builder: Any, *vectors: Any) -> Any:
    """Lays vectors of equal width end to end. Their number must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first = concat(builder, *vectors[:half])
    second = concat(builder, *vectors[half:])
    return shuffle(builder, first, second, range(2 * first.type.count))


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, INT32(0))
    return shuffle(builder, one, one, [0] * lanes)


def multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    """first * second + addend, as a fused multiply-add (FMA) where the target has one."""
    return call(builder, f"llvm.fmuladd.v{first.type.count}f32", first.type, first, second, addend)


def read(builder: Any, address: Any, element: Any, lanes: int) -> Any:
    """An unaligned load of a vector whose elements have this LLVM type."""
    return builder.load(builder.bitcast(address, ir.VectorType(element, lanes).as_pointer()), align=1)


def read_masked(builder: Any, address: Any, lanes: int, count: Any) -> Any:
    """A masked load of `count` float32 values, with zeros after them. A whole vector takes a branch to a plain load."""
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
    """A mask that is true in the first `count` lanes."""
    numbers = ir.VectorType(INT32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, broadcast(builder, builder.trunc(count, INT32), lanes))


def _as_vector(builder: Any, value: Value, lanes: int) -> Any:
    """Broadcasts a scalar, and leaves a vector as it is."""
    if isinstance(value.type, VectorType):
        return value.ir
    return broadcast(builder, as_float32(builder, value), lanes)


# Kernels call these. An argument named `lanes` must be a compile-time constant.


@instruction(lambda value, lanes: VectorType(lanes.literal_value))
def splat(builder: Any, value: Value, lanes: Value) -> Any:
    """A vector with the scalar in every lane."""
    return _as_vector(builder, value, lanes.type.literal_value)


@instruction(lambda pointer, lanes: VectorType(lanes.literal_value))
def load(builder: Any, pointer: Value, lanes: Value) -> Any:
    """Loads float32, float16 or bfloat16 values, and converts them to float32."""
    stored = read(builder, pointer.ir, pointer.type.stored_as, lanes.type.literal_value)
    return widen(builder, stored, pointer.type.dtype)


@instruction(lambda pointer, lanes, count: VectorType(lanes.literal_value))
def load_masked(builder: Any, pointer: Value, lanes: Value, count: Value) -> Any:
    """Loads float32 at the end of a row: it reads at most `count` values, and the other lanes are zero."""
    return read_masked(builder, pointer.ir, lanes.type.literal_value, count.ir)


@instruction(lambda pointer, vector: types.none)
def store(builder: Any, pointer: Value, vector: Value) -> None:
    builder.store(vector.ir, builder.bitcast(pointer.ir, vector.ir.type.as_pointer()), align=4)


@instruction(lambda pointer, vector, count: types.none)
def store_masked(builder: Any, pointer: Value, vector: Value, count: Value) -> None:
    """Writes at most `count` values. A whole vector branches to a plain store, as masked ones are slow on some CPUs."""
    lanes = vector.type.lanes
    with builder.if_else(builder.icmp_signed(">=", count.ir, INT64(lanes)), likely=True) as (whole, part):
        with whole:
            builder.store(vector.ir, builder.bitcast(pointer.ir, vector.ir.type.as_pointer()), align=4)
        with part:
            mask = _lanes_below(builder, count.ir, lanes)
            call(builder, f"llvm.masked.store.v{lanes}f32.p0", ir.VoidType(), vector.ir, pointer.ir, INT32(4), mask)


@instruction(lambda a, b, c, d: VectorType(4 * a.lanes))
def concat_four(builder: Any, a: Value, b: Value, c: Value, d: Value) -> Any:
    return concat(builder, a.ir, b.ir, c.ir, d.ir)


@instruction(lambda vector: VectorType(4))
def reduce_quarters(builder: Any, vector: Value) -> Any:
    """The horizontal sum of each quarter of the vector. It adds neighbouring lanes until four are left."""
    sums = vector.ir
    while sums.type.count > 4:
        even = shuffle(builder, sums, sums, range(0, sums.type.count, 2))
        odd = shuffle(builder, sums, sums, range(1, sums.type.count, 2))
        sums = builder.fadd(even, odd)
    return sums


@instruction(lambda vector: types.float32)
def reduce_sum(builder: Any, vector: Value) -> Any:
    """The sum of all lanes."""
    name = f"llvm.vector.reduce.fadd.v{vector.type.lanes}f32"
    return call(builder, name, FLOAT, FLOAT(0), vector.ir, fastmath=("reassoc", "nsz"))


@instruction(lambda first, second: first)
def maximum(builder: Any, first: Value, second: Value) -> Any:
    """The larger value in each lane. Where `first` is NaN, the result is `second`."""
    return builder.select(builder.fcmp_ordered(">", first.ir, second.ir), first.ir, second.ir)


@instruction(lambda vector: types.float32)
def reduce_max(builder: Any, vector: Value) -> Any:
    """The largest of all lanes, none of which may be NaN."""
    return call(builder, f"llvm.vector.reduce.fmax.v{vector.type.lanes}f32", FLOAT, vector.ir, fastmath=("nnan",))


@instruction(lambda vector, start, stop, other: vector)
def keep_lanes(builder: Any, vector: Value, start: Value, stop: Value, other: Value) -> Any:
    """Keeps the lanes in `range(start, stop)`, and fills the rest with `other`."""
    lanes = vector.type.lanes
    from_start = builder.not_(_lanes_below(builder, start.ir, lanes))
    before_stop = _lanes_below(builder, stop.ir, lanes)
    inside = builder.and_(from_start, before_stop)
    return builder.select(inside, vector.ir, _as_vector(builder, other, lanes))


@instruction(lambda vector: vector)
def exp(builder: Any, vector: Value) -> Any:
    """e^x in each lane, by Cody-Waite range reduction and a polynomial.

    e^x = 2^n * e^r, where n is whole and |r| <= ln(2) / 2. For such r, Taylor's series up to r^7 is exact to float32.
    The result is 0 below MIN_EXPONENT, stays finite above MAX_EXPONENT, and is NaN for NaN.
    """
    x = vector.ir
    too_large = builder.fcmp_ordered(">", x, constant(x, MAX_EXPONENT))
    x = builder.select(too_large, constant(x, MAX_EXPONENT), x)
    rounded = multiply_add(builder, x, constant(x, LOG2_E), constant(x, ROUNDER))  # its low bits are n
    # ROUNDER is subtracted as an integer. LLVM could cancel a float subtraction against the addition, and not round.
    bits = builder.bitcast(rounded, shaped(x, INT32))
    whole = builder.sub(bits, constant(bits, ROUNDER_BITS))
    n = builder.sitofp(whole, x.type)
    r = multiply_add(builder, n, constant(x, -LN2_HIGH), x)
    r = multiply_add(builder, n, constant(x, -LN2_LOW), r)
    series = constant(x, 1 / math.factorial(7))
    for power in reversed(range(7)):
        series = multiply_add(builder, series, r, constant(x, 1 / math.factorial(power)))
    biased_exponent = builder.add(whole, constant(bits, 127))
    two_to_n = builder.bitcast(builder.shl(biased_exponent, constant(bits, 23)), x.type)
    too_small = builder.fcmp_ordered("<", x, constant(x, MIN_EXPONENT))
    return builder.select(too_small, constant(x, 0.0), builder.fmul(series, two_to_n))


def _vector_operator(operation: Any, opcode: str) -> None:
    """Overloads a Python operator with an LLVM opcode, for the case that its left operand is a vector."""

    @instruction(lambda left, right: left)
    def apply(builder: Any, left: Value, right: Value) -> Any:
        emit = getattr(builder, opcode)
        return emit(left.ir, _as_vector(builder, right, left.type.lanes), flags=("contract",))

    overload_for(VectorType, operation, lambda left, right: apply(left, right))


_vector_operator(operator.add, "fadd")
_vector_operator(operator.sub, "fsub")
_vector_operator(operator.mul, "fmul")
_vector_operator(operator.truediv, "fdiv")


@inline
def times_sigmoid(value: Vector, x: Vector) -> Vector:
    """value * sigmoid(x)."""
    return value / (exp(x * -1.0) + 1.0)
