"""Conversions between float32 and the 16-bit floats, as LLVM instructions. A 16-bit float travels as its bits."""

from typing import Any

from llvmlite import ir
from numba import types

from lorafleet_shard.kernels.cpu import target
from lorafleet_shard.kernels.cpu.source.jit import FLOAT, INT32, Value, constant, shaped

SHORT = ir.IntType(16)
BIAS_GAP = 127 - 15  # between the exponents of float32 and float16
FRACTION_GAP = 23 - 10


def as_float32(builder: Any, value: Value) -> Any:
    """From any of Numba's numbers."""
    if isinstance(value.type, types.Integer):
        return builder.sitofp(value.ir, FLOAT)
    return builder.fptrunc(value.ir, FLOAT)


def widen(builder: Any, stored: Any, element: str) -> Any:
    """To float32, which is exact. It takes a scalar or a vector."""
    if element == "float32":
        return stored
    floats = shaped(stored, FLOAT)
    if element == "float16" and target.current().converts_float16:
        return builder.fpext(builder.bitcast(stored, shaped(stored, ir.HalfType())), floats)
    words = builder.zext(stored, shaped(stored, INT32))
    if element == "bfloat16":  # the upper half of a float32
        return builder.bitcast(builder.shl(words, constant(words, 16)), floats)
    # The exponent and fraction move into place, and a multiplication corrects the bias, for subnormals too.
    size = builder.and_(words, constant(words, 0x7FFF))
    moved = builder.bitcast(builder.shl(size, constant(words, FRACTION_GAP)), floats)
    bits = builder.bitcast(builder.fmul(moved, constant(moved, 2.0**BIAS_GAP)), words.type)
    is_finite = builder.icmp_signed("<", size, constant(words, 0x7C00))
    bits = builder.select(is_finite, bits, builder.or_(bits, constant(words, 0x7F800000)))
    sign = builder.shl(builder.xor(words, size), constant(words, 16))
    return builder.bitcast(builder.or_(bits, sign), floats)


def narrow(builder: Any, value: Any, element: str) -> Any:
    """Rounds one float32 to the nearest, with ties to even."""
    if element == "float32":
        return value
    if element == "float16" and target.current().converts_float16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), SHORT)
    bits = builder.bitcast(value, INT32)
    rounded = _round_off(builder, bits, 16) if element == "bfloat16" else _float16_bits(builder, bits)
    return builder.select(builder.fcmp_unordered("uno", value, value), SHORT(0x7FFF), builder.trunc(rounded, SHORT))


def _float16_bits(builder: Any, bits: Any) -> Any:
    size = builder.and_(bits, INT32(0x7FFFFFFF))
    magnitude = builder.bitcast(size, FLOAT)
    normal = _round_off(builder, builder.sub(size, INT32(BIAS_GAP << 23)), FRACTION_GAP)
    # Beside 0.5, a float32's last bit is worth as much as a subnormal float16's, so the addition does the rounding.
    subnormal = builder.and_(builder.bitcast(builder.fadd(magnitude, FLOAT(0.5)), INT32), INT32(0x7FFF))
    result = builder.select(builder.fcmp_ordered("<", magnitude, FLOAT(2.0**-14)), subnormal, normal)
    result = builder.select(builder.fcmp_ordered("<", magnitude, FLOAT(2.0**16)), result, INT32(0x7C00))
    return builder.or_(result, builder.lshr(builder.xor(bits, size), INT32(16)))


def _round_off(builder: Any, bits: Any, count: int) -> Any:
    """Drops the lowest bits."""
    is_odd = builder.and_(builder.lshr(bits, INT32(count)), INT32(1))
    below_half = INT32((1 << count - 1) - 1)
    return builder.lshr(builder.add(bits, builder.add(is_odd, below_half)), INT32(count))
