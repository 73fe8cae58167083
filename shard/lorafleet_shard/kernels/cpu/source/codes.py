"""How a panel's quantised codes become float32 in registers, a run of RUN inputs at a time. `products` packs them.

    int8, fp8      for each input, a byte for each of the PANEL outputs. int8 is signed
    int4, levels   for each output, a 32-bit word with the run's eight codes, the first in the lowest bits

"levels" are nf4 and fp4, whose codes are indexes into a table of 16 values. A decoded value is the code's own times
a power of two, which saves an instruction for each vector; see `_loss`.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lorafleet_shard.config.quantization import RUN
from lorafleet_shard.kernels.cpu import target
from lorafleet_shard.kernels.cpu.source.floats import SHORT, widen
from lorafleet_shard.kernels.cpu.source.jit import FLOAT, INT32, INT64, Value, call, constant, instruction, shaped
from lorafleet_shard.kernels.cpu.source.pointers import BYTE
from lorafleet_shard.kernels.cpu.source.tiles import PANEL, outer_product
from lorafleet_shard.kernels.cpu.source.vectors import LANES, VectorType, join, multiply_add, read, shuffle

BITS = {"int8": 8, "fp8": 8, "int4": 4, "levels": 4}
FLOATS = ir.VectorType(FLOAT, PANEL)
LEVELS = 16
LANE_BYTES = 16  # byte shuffles work within stretches of this size


@instruction(lambda codes: types.int64)
def run_bytes(builder: Any, codes: Value) -> Any:
    return INT64(RUN * PANEL * BITS[codes.type.element] // 8)


@instruction(lambda codes: VectorType(RUN))
def run_gains(builder: Any, codes: Value) -> Any:
    """What to multiply a run's inputs by, before they meet its decoded values."""
    return ir.VectorType(FLOAT, RUN)([_loss(codes.type.element, index) for index in range(RUN)])


@instruction(lambda codes, zeros: VectorType(PANEL))
def load_zeros(builder: Any, codes: Value, zeros: Value) -> Any:
    """The code that stands for zero, for each output. Only the integer formats have one."""
    if codes.type.element not in ("int4", "int8"):
        return FLOATS(None)
    return builder.sitofp(read(builder, zeros.ir, BYTE, PANEL), FLOATS)


@instruction(lambda tiles, x, stride, codes, levels: tiles)
def add_run(builder: Any, tiles: Value, x: Value, stride: Value, codes: Value, levels: Value) -> Any:
    """Adds x (rows, RUN) @ the run's decoded values to a pair of tiles. They take turns, to hide the latency."""
    pair = cgutils.unpack_tuple(builder, tiles.ir)
    for index, values in enumerate(_decode(builder, codes, levels.ir)):
        pair[index % 2] = outer_product(builder, pair[index % 2], builder.gep(x.ir, [INT64(index)]), stride.ir, values)
    return cgutils.pack_array(builder, pair)


@instruction(lambda weights, codes, levels, scale, offset: types.none)
def store_run(builder: Any, weights: Value, codes: Value, levels: Value, scale: Value, offset: Value) -> None:
    """weights (RUN, PANEL) = the codes' own values * scale + offset."""
    lines = builder.bitcast(weights.ir, FLOATS.as_pointer())
    for index, values in enumerate(_decode(builder, codes, levels.ir)):
        gain = builder.fmul(scale.ir, constant(scale.ir, _loss(codes.type.element, index)))
        builder.store(multiply_add(builder, values, gain, offset.ir), builder.gep(lines, [INT64(index)]), align=4)


def _loss(kind: str, index: int) -> float:
    """A code's own value over its decoded one."""
    if kind == "int4":  # a code is masked where it lies in its half of the word, rather than shifted down
        return 16.0 ** -(index % 4)
    return 256.0 if kind == "fp8" else 1.0  # FP8's exponent has a bias of 7, and float16's of 15


def _decode(builder: Any, codes: Value, levels: Any) -> Iterator[Any]:
    """A vector for each input of the run. Each is emitted only when it is wanted, so that few are alive at once."""
    kind = codes.type.element
    if BITS[kind] == 8:
        for index in range(RUN):
            own = read(builder, builder.gep(codes.ir, [INT64(index * PANEL)]), BYTE, PANEL)
            yield builder.sitofp(own, FLOATS) if kind == "int8" else _fp8(builder, own)
        return
    words = read(builder, codes.ir, INT32, PANEL)
    if kind == "int4":
        for index in range(RUN):
            half = builder.lshr(words, constant(words, index // 4 * 16))
            yield builder.sitofp(builder.and_(half, constant(words, 15 << index % 4 * 4)), FLOATS)
    elif LANES >= LEVELS:  # the table fits one register
        table = read(builder, levels, FLOAT, LEVELS)
        for index in range(RUN):
            nibbles = builder.and_(builder.lshr(words, constant(words, 4 * index)), constant(words, 15))
            yield _permute(builder, table, nibbles)
    else:
        yield from _levels_by_bytes(builder, words, levels)


def _fp8(builder: Any, codes: Any) -> Any:
    """The sign, exponent and fraction move to their places in a float16."""
    shorts = builder.sext(codes, shaped(codes, SHORT))
    bits = builder.and_(builder.shl(shorts, constant(shorts, 7)), constant(shorts, ~0x4000))
    return widen(builder, bits, "float16")


def _levels_by_bytes(builder: Any, words: Any, levels: Any) -> Iterator[Any]:
    """Each of a float's four bytes is looked up in a 16-byte table of its own, and the results are interleaved.

    `levels` has those four tables after the floats. It yields in the order of the inputs, two to a byte of codes.
    """
    size = 4 * PANEL
    packed = builder.bitcast(words, ir.VectorType(BYTE, size))
    # Within each stretch of four words: their first bytes, then their second bytes, and so on.
    by_byte = shuffle(builder, packed, packed, (at // 16 * 16 + at % 4 * 4 + at % 16 // 4 for at in range(size)))
    halves = (by_byte, builder.lshr(by_byte, constant(by_byte, 4)))
    tables = [read(builder, builder.gep(levels, [INT64(LEVELS + 4 * plane)]), BYTE, LEVELS) for plane in range(4)]
    for index in range(RUN):
        nibbles = builder.and_(halves[index % 2], constant(by_byte, 15))
        planes = [_shuffle_bytes(builder, table, nibbles) for table in tables]
        byte = index // 2
        low = _interleave(builder, planes[0], planes[1], BYTE, byte // 2)
        high = _interleave(builder, planes[2], planes[3], BYTE, byte // 2)
        yield builder.bitcast(_interleave(builder, low, high, SHORT, byte % 2), FLOATS)


def _interleave(builder: Any, first: Any, second: Any, element: Any, half: int) -> Any:
    """Alternates the elements of both from one half of each 16-byte stretch: x86's unpack, and Arm's zip."""
    stretch = LANE_BYTES * 8 // element.width
    kind = ir.VectorType(element, 4 * PANEL * 8 // element.width)
    lanes = (
        at // stretch * stretch + half * stretch // 2 + at % stretch // 2 + at % 2 * kind.count
        for at in range(kind.count)
    )
    return shuffle(builder, builder.bitcast(first, kind), builder.bitcast(second, kind), lanes)


def _shuffle_bytes(builder: Any, table: Any, indexes: Any) -> Any:
    """table[indexes], a register at a time."""
    size = 4 * LANES
    parts = [shuffle(builder, indexes, indexes, range(at, at + size)) for at in range(0, indexes.type.count, size)]
    if target.current().name != "avx2":
        return join(builder, *(_permute(builder, table, part) for part in parts))
    both = join(builder, table, table)  # LLVM does not find this instruction by itself
    return join(builder, *(call(builder, "llvm.x86.avx2.pshuf.b", both.type, both, part) for part in parts))


def _permute(builder: Any, table: Any, indexes: Any) -> Any:
    """table[indexes], lane by lane, which LLVM makes one instruction where the target has it."""
    values = shaped(indexes, table.type.element)(ir.Undefined)
    for lane in map(INT32, range(indexes.type.count)):
        value = builder.extract_element(table, builder.extract_element(indexes, lane))
        values = builder.insert_element(values, value, lane)
    return values
