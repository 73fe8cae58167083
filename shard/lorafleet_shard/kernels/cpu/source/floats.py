"""Emits the LLVM IR that converts between float32 and float16 or bfloat16. A 16-bit float is held as an int16.

bfloat16 is the upper half of a float32. float16 has one instruction on most targets, and is bit arithmetic on SSE2.
"""

from typing import Any

from llvmlite import ir
from numba import types

from lorafleet_shard.kernels.cpu import target
from lorafleet_shard.kernels.cpu.source.jit import FLOAT, INT32, Value, constant, shaped

SHORT = ir.IntType(16)
BIAS_GAP = 127 - 15  # float32's exponent bias, less float16's
FRACTION_GAP = 23 - 10  # float32's bits of fraction, less float16's
FLOAT16_INFINITY = 0x7C00
FLOAT32_INFINITY = 0x7F800000
NAN_16 = 0x7FFF  # a NaN in both float16 and bfloat16


def as_float32(builder: Any, value: Value) -> Any:
    """Converts a scalar of any of Numba's integer or float types."""
    if isinstance(value.type, types.Integer):
        return builder.sitofp(value.ir, FLOAT)
    return builder.fptrunc(value.ir, FLOAT)


def widen(builder: Any, stored: Any, dtype: str) -> Any:
    """Converts a scalar or a vector of this dtype to float32, which is exact."""
    if dtype == "float32":
        return stored
    floats = shaped(stored, FLOAT)
    if dtype == "float16" and target.current().converts_float16:
        return builder.fpext(builder.bitcast(stored, shaped(stored, ir.HalfType())), floats)
    words = builder.zext(stored, shaped(stored, INT32))
    if dtype == "bfloat16":
        return builder.bitcast(builder.shl(words, constant(words, 16)), floats)
    # The exponent and fraction shift into place, and a multiplication corrects the bias, for subnormals too.
    unsigned = builder.and_(words, constant(words, 0x7FFF))
    moved = builder.bitcast(builder.shl(unsigned, constant(words, FRACTION_GAP)), floats)
    bits = builder.bitcast(builder.fmul(moved, constant(moved, 2.0**BIAS_GAP)), words.type)
    is_finite = builder.icmp_signed("<", unsigned, constant(words, FLOAT16_INFINITY))
    bits = builder.select(is_finite, bits, builder.or_(bits, constant(words, FLOAT32_INFINITY)))
    sign = builder.shl(builder.xor(words, unsigned), constant(words, 16))
    return builder.bitcast(builder.or_(bits, sign), floats)


def narrow(builder: Any, value: Any, dtype: str) -> Any:
    """Converts one float32 to this dtype. As in PyTorch, it rounds to the nearest, with ties to even."""
    if dtype == "float32":
        return value
    if dtype == "float16" and target.current().converts_float16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), SHORT)
    bits = builder.bitcast(value, INT32)
    rounded = _round_off(builder, bits, 16) if dtype == "bfloat16" else _float16_bits(builder, bits)
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.select(is_nan, SHORT(NAN_16), builder.trunc(rounded, SHORT))


def _float16_bits(builder: Any, bits: Any) -> Any:
    """From the bits of a float32 that is not NaN to those of the nearest float16, in the low half of an int32."""
    unsigned = builder.and_(bits, INT32(0x7FFFFFFF))
    magnitude = builder.bitcast(unsigned, FLOAT)
    normal = _round_off(builder, builder.sub(unsigned, INT32(BIAS_GAP << 23)), FRACTION_GAP)
    # The last bit of the float32 0.5 is worth 2^-24, as is that of a subnormal float16. So adding 0.5 rounds it.
    subnormal = builder.and_(builder.bitcast(builder.fadd(magnitude, FLOAT(0.5)), INT32), INT32(0x7FFF))
    is_subnormal = builder.fcmp_ordered("<", magnitude, FLOAT(2.0**-14))
    result = builder.select(is_subnormal, subnormal, normal)
    is_in_range = builder.fcmp_ordered("<", magnitude, FLOAT(2.0**16))
    result = builder.select(is_in_range, result, INT32(FLOAT16_INFINITY))
    sign = builder.lshr(builder.xor(bits, unsigned), INT32(16))
    return builder.or_(result, sign)


def _round_off(builder: Any, bits: Any, count: int) -> Any:
    """Shifts the lowest `count` bits out, rounding to the nearest with ties to even."""
    is_odd = builder.and_(builder.lshr(bits, INT32(count)), INT32(1))
    below_half = INT32((1 << (count - 1)) - 1)
    return builder.lshr(builder.add(bits, builder.add(is_odd, below_half)), INT32(count))
