"""Dequantisation in registers: the instructions that turn a panel's codes into vectors of float32.

They work on a run: the codes of RUN consecutive inputs, for the PANEL outputs of a panel. The dtype of the pointer to
the codes names their format, and a run is laid out as follows.

    int8, fp8      (RUN, PANEL) bytes. int8 is signed, and fp8 is E4M3
    int4, levels   (PANEL,) 32-bit words. Each has one output's eight codes, the first in the lowest bits

"levels" stands for NF4 and FP4, whose codes are indexes into a lookup table of 16 values.

To save an instruction for each vector, decoding may leave a value off by a known power of two; see `_factor`. The
callers fold that factor into something that they multiply by anyway: the inputs, or the group's scale.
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
from lorafleet_shard.kernels.cpu.source.tiles import PANEL, emit_add_outer
from lorafleet_shard.kernels.cpu.source.vectors import LANES, VectorType, concat, multiply_add, read, shuffle

BITS = {"int8": 8, "fp8": 8, "int4": 4, "levels": 4}
PANEL_ROW = ir.VectorType(FLOAT, PANEL)
LEVELS = 16  # the entries of a lookup table
SEGMENT_BYTES = 16  # byte shuffles and unpacks work within each 128-bit segment of a register


@instruction(lambda codes: types.int64)
def run_bytes(builder: Any, codes: Value) -> Any:
    """The size of one run in this format."""
    return INT64(RUN * PANEL * BITS[codes.type.dtype] // 8)


@instruction(lambda codes: VectorType(RUN))
def run_factors(builder: Any, codes: Value) -> Any:
    """The `_factor` of each input of a run. The inputs of `add_run` must have been multiplied by these."""
    return ir.VectorType(FLOAT, RUN)([_factor(codes.type.dtype, index) for index in range(RUN)])


@instruction(lambda codes, zero_points: VectorType(PANEL))
def load_zero_points(builder: Any, codes: Value, zero_points: Value) -> Any:
    """Loads one group's zero point for each output. Only the integer formats have any, and the others get zeros."""
    if codes.type.dtype not in ("int4", "int8"):
        return PANEL_ROW(None)
    return builder.sitofp(read(builder, zero_points.ir, BYTE, PANEL), PANEL_ROW)


@instruction(lambda tiles, x, stride, codes, levels: tiles)
def add_run(builder: Any, tiles: Value, x: Value, stride: Value, codes: Value, levels: Value) -> Any:
    """Adds x (rows, RUN) @ the decoded run (RUN, PANEL) to a pair of tiles, whose sum is the result.

    The inputs go to the two tiles in turn, which hides the latency of a multiply-add.
    """
    pair = cgutils.unpack_tuple(builder, tiles.ir)
    for index, values in enumerate(_decode(builder, codes, levels.ir)):
        column = builder.gep(x.ir, [INT64(index)])
        pair[index % 2] = emit_add_outer(builder, pair[index % 2], column, stride.ir, values)
    return cgutils.pack_array(builder, pair)


@instruction(lambda weights, codes, levels, scale, offset: types.none)
def dequantize_run(builder: Any, weights: Value, codes: Value, levels: Value, scale: Value, offset: Value) -> None:
    """weights (RUN, PANEL) = the codes' values * scale (PANEL,) + offset (PANEL,)."""
    rows = builder.bitcast(weights.ir, PANEL_ROW.as_pointer())
    for index, values in enumerate(_decode(builder, codes, levels.ir)):
        corrected_scale = builder.fmul(scale.ir, constant(scale.ir, _factor(codes.type.dtype, index)))
        row = multiply_add(builder, values, corrected_scale, offset.ir)
        builder.store(row, builder.gep(rows, [INT64(index)]), align=4)


def _factor(dtype: str, index: int) -> float:
    """What to multiply a decoded value by to get the code's true value, for the input at this index in its run."""
    if dtype == "int4":  # a code is masked where it lies in its half of the word, and not shifted down
        return 16.0 ** -(index % 4)
    if dtype == "fp8":  # it is read as a float16, whose exponent has a bias of 15 where FP8's has 7
        return 2.0 ** (15 - 7)
    return 1.0


def _decode(builder: Any, codes: Value, levels: Any) -> Iterator[Any]:
    """Yields a vector of PANEL decoded values for each input of a run.

    A vector's IR is emitted only when the caller asks for it, so that few vectors occupy registers at once.
    """
    dtype = codes.type.dtype
    if BITS[dtype] == 8:
        for index in range(RUN):
            row = read(builder, builder.gep(codes.ir, [INT64(index * PANEL)]), BYTE, PANEL)
            yield builder.sitofp(row, PANEL_ROW) if dtype == "int8" else _decode_fp8(builder, row)
        return
    words = read(builder, codes.ir, INT32, PANEL)
    if dtype == "int4":
        for index in range(RUN):
            half, nibble = divmod(index, 4)
            half_words = builder.lshr(words, constant(words, 16 * half))
            masked = builder.and_(half_words, constant(words, 0xF << (4 * nibble)))
            yield builder.sitofp(masked, PANEL_ROW)
    elif LANES >= LEVELS:  # the table fits one register, so a lookup is one permute
        table = read(builder, levels, FLOAT, LEVELS)
        for index in range(RUN):
            shifted = builder.lshr(words, constant(words, 4 * index))
            yield _permute(builder, table, builder.and_(shifted, constant(words, 0xF)))
    else:
        yield from _look_up_bytewise(builder, words, levels)


def _decode_fp8(builder: Any, codes: Any) -> Any:
    """Shifts the sign, exponent and fraction to their places in a float16, and converts that to float32."""
    shorts = builder.sext(codes, shaped(codes, SHORT))
    shifted = builder.shl(shorts, constant(shorts, 7))
    bits = builder.and_(shifted, constant(shorts, ~0x4000))  # clears the second copy of the sign
    return widen(builder, bits, "float16")


def _look_up_bytewise(builder: Any, words: Any, levels: Any) -> Iterator[Any]:
    """`_decode` for a lookup table that is wider than a register, with byte shuffles: x86's `pshufb`, Arm's `tbl`.

    Such a shuffle reads a table of 16 bytes. So the table is split into four planes, one for each byte of a float32,
    which follow the 16 floats in `levels`. A code is looked up in each, and the results are interleaved into floats.
    """
    packed = builder.bitcast(words, ir.VectorType(BYTE, 4 * PANEL))
    # Transposes each segment of four words: first come the words' first bytes, then their second bytes, and so on.
    order = [
        segment + 4 * word + byte
        for segment in range(0, 4 * PANEL, SEGMENT_BYTES)
        for byte in range(4)
        for word in range(4)
    ]
    transposed = shuffle(builder, packed, packed, order)
    by_nibble = (transposed, builder.lshr(transposed, constant(transposed, 4)))
    tables = [read(builder, builder.gep(levels, [INT64(LEVELS + 4 * plane)]), BYTE, LEVELS) for plane in range(4)]
    for index in range(RUN):
        byte, nibble = divmod(index, 2)  # where this input's code lies in its word
        indexes = builder.and_(by_nibble[nibble], constant(transposed, 0xF))
        planes = [_shuffle_bytes(builder, table, indexes) for table in tables]
        # Each interleaving keeps half of a segment, so the two together select the quarter that came from `byte`.
        low = _interleave(builder, planes[0], planes[1], BYTE, half=byte // 2)
        high = _interleave(builder, planes[2], planes[3], BYTE, half=byte // 2)
        yield builder.bitcast(_interleave(builder, low, high, SHORT, half=byte % 2), PANEL_ROW)


def _interleave(builder: Any, first: Any, second: Any, element: Any, half: int) -> Any:
    """Alternates the elements of two vectors, from the low (0) or high (1) half of each segment: unpack, or zip."""
    segment_lanes = SEGMENT_BYTES * 8 // element.width
    vector_type = ir.VectorType(element, 4 * PANEL * 8 // element.width)
    lanes = []
    for segment in range(0, vector_type.count, segment_lanes):
        start = segment + half * segment_lanes // 2
        for lane in range(start, start + segment_lanes // 2):
            lanes += [lane, vector_type.count + lane]
    return shuffle(builder, builder.bitcast(first, vector_type), builder.bitcast(second, vector_type), lanes)


def _shuffle_bytes(builder: Any, table: Any, indexes: Any) -> Any:
    """table[indexes] for a table of 16 bytes, one register of indexes at a time."""
    register_bytes = 4 * LANES
    starts = range(0, indexes.type.count, register_bytes)
    parts = [shuffle(builder, indexes, indexes, range(start, start + register_bytes)) for start in starts]
    if target.current().name == "avx2":  # LLVM does not find this instruction by itself
        doubled = concat(builder, table, table)
        results = [call(builder, "llvm.x86.avx2.pshuf.b", doubled.type, doubled, part) for part in parts]
    else:
        results = [_permute(builder, table, part) for part in parts]
    return concat(builder, *results)


def _permute(builder: Any, table: Any, indexes: Any) -> Any:
    """table[indexes], written lane by lane. LLVM makes that one permute instruction where the target has one."""
    values = shaped(indexes, table.type.element)(ir.Undefined)
    for lane in map(INT32, range(indexes.type.count)):
        value = builder.extract_element(table, builder.extract_element(indexes, lane))
        values = builder.insert_element(values, value, lane)
    return values
