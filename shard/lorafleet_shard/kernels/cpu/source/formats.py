"""How a panel of weights in each format becomes float32 in registers. `products` packs the panels.

A panel has the weights of PANEL outputs. For each input, in order, it holds:

    float32, float16   a value for each output
    bfloat16           the same, with outputs j and j + PANEL / 2 in one 32-bit word: a shift and a mask widen them
    int8, fp8          a byte for each output
    int4, levels       half a byte for each output. The codes of a run of 8 inputs fill one 32-bit word

"levels" are nf4 and fp4, whose codes are indexes into a table of 16 values.
"""

from typing import Any

from llvmlite import ir
from numba import types

from lorafleet_shard.kernels.cpu import target
from lorafleet_shard.kernels.cpu.source.jit import FLOAT, INT32, INT64, Value, call, instruction
from lorafleet_shard.kernels.cpu.source.pointers import BYTE, FLOATING, SHORT, Pointer, constant, shaped, widen
from lorafleet_shard.kernels.cpu.source.tiles import PANEL
from lorafleet_shard.kernels.cpu.source.vectors import VectorType, join, multiply_add, read, shuffle

BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "fp8": 8, "int4": 4, "levels": 4}
FP8_GAIN = 256.0  # between the exponent biases of FP8 (7) and of float16 (15)


@instruction(lambda panels: types.int64)
def input_bytes(builder: Any, panels: Value) -> Any:
    """What a panel holds for each input."""
    return INT64(PANEL * BITS[panels.type.element] // 8)


@instruction(lambda panels: Pointer("uint8"))
def as_bytes(builder: Any, panels: Value) -> Any:
    return builder.bitcast(panels.ir, BYTE.as_pointer())


@instruction(lambda panels, scales, zeros: types.UniTuple(VectorType(PANEL), 2))
def load_group(builder: Any, panels: Value, scales: Value, zeros: Value) -> Any:
    """The (scale, offset) that make weights of one group's codes. A format reads only what it has."""
    kind = panels.type.element
    scale = offset = ir.VectorType(FLOAT, PANEL)(None)
    if kind not in FLOATING:
        scale = read(builder, scales.ir, FLOAT, PANEL)
    if kind == "fp8":
        scale = builder.fmul(scale, constant(scale, FP8_GAIN))
    if kind in ("int4", "int8"):
        zero = builder.uitofp(read(builder, zeros.ir, BYTE, PANEL), scale.type)
        offset = builder.fneg(builder.fmul(zero, scale))
    pair = builder.insert_value(ir.ArrayType(scale.type, 2)(None), scale, 0)
    return builder.insert_value(pair, offset, 1)


@instruction(lambda panels, run, index, group, levels: VectorType(PANEL))
def load_weights(builder: Any, panels: Value, run: Value, index: Value, group: Value, levels: Value) -> Any:
    """The weights that meet input `index` of the run that starts at the byte pointer `run`."""
    kind = panels.type.element
    scale, offset = builder.extract_value(group.ir, 0), builder.extract_value(group.ir, 1)
    own = builder.gep(run.ir, [builder.mul(index.ir, INT64(PANEL * BITS[kind] // 8))])
    if kind == "bfloat16":
        words = read(builder, own, INT32, PANEL // 2)
        halves = builder.shl(words, constant(words, 16)), builder.and_(words, constant(words, -(1 << 16)))
        return builder.bitcast(join(builder, *halves), scale.type)
    if kind in FLOATING:
        return widen(builder, read(builder, own, FLOATING[kind], PANEL), kind)
    if kind == "fp8":  # sign, exponent and fraction move to their places in a float16
        shorts = builder.sext(read(builder, own, BYTE, PANEL), shaped(scale, SHORT))
        bits = builder.and_(builder.shl(shorts, constant(shorts, 7)), constant(shorts, ~0x4000))
        return builder.fmul(widen(builder, bits, "float16"), scale)
    if kind == "int8":
        return multiply_add(builder, builder.uitofp(read(builder, own, BYTE, PANEL), scale.type), scale, offset)
    words = read(builder, run.ir, INT32, PANEL)
    if kind == "int4":
        return multiply_add(builder, builder.sitofp(_nibbles(builder, words, index.ir), scale.type), scale, offset)
    table = read(builder, levels.ir, FLOAT, 16)
    return builder.fmul(_look_up(builder, table, _nibbles(builder, words, index.ir)), scale)


def _nibbles(builder: Any, words: Any, index: Any) -> Any:
    from lorafleet_shard.kernels.cpu.source.vectors import broadcast

    shift = broadcast(builder, builder.trunc(builder.mul(index, INT64(4)), INT32), words.type.count)
    return builder.and_(builder.lshr(words, shift), constant(words, 15))


def _look_up(builder: Any, table: Any, codes: Any) -> Any:
    values = shaped(codes, table.type.element)(ir.Undefined)
    for lane in map(INT32, range(codes.type.count)):
        value = builder.extract_element(table, builder.extract_element(codes, lane))
        values = builder.insert_element(values, value, lane)
    return values
