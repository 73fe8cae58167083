"""The bytes that quantised weights and their matmuls take, from the scheme alone."""

import math
from typing import NamedTuple

from lorafleet_shard.config.quantization import BITS, RUN, QuantScheme

TRITON_TILE = 1 << 26  # how many weights a large matmul dequantises at a time: enough to keep a GPU's GEMM busy
CPU_CALL_BYTES = 8 << 10  # the Python objects of one call


class _GroupLayout(NamedTuple):
    """How a `QuantizedWeight` holds some columns of a matrix: group by group, each padded to whole runs."""

    num_groups: int
    width: int  # the columns, with their padding
    is_even: bool  # whether all groups are equally wide


def quantized_bytes(scheme: QuantScheme, rows: int, columns: range, inputs: int, compacted: bool = False) -> int:
    """The bytes of some rows and columns of a matrix that is `inputs` wide. With act-order, this is an upper bound.

    `compacted` is for what `QuantizedWeight.compacted` gives.
    """
    num_groups, width, is_even = _group_layout(scheme, columns, inputs)
    group_bytes = 5 if scheme.kind.startswith("int") else 4  # a float32 scale, and an integer kind's zero point
    if compacted and scheme.kind == "mxfp4":
        group_bytes = 1
    total = rows * (width * BITS[scheme.kind] // 8 + num_groups * group_bytes)
    if scheme.act_order or width != len(columns):
        total += 4 * width  # each column's input, as int32
    if not is_even:
        total += 4 * width // RUN  # each run's group, as int32
    return total


def matmul_scratch(
    scheme: QuantScheme, rows: int, columns: range, inputs: int, item: int, triton: bool
) -> tuple[int, int]:
    """The bytes that a quantised matmul needs beyond an unquantised one's: a fixed part, and a part for each token.

    `item` is the bytes in an element of the model's dtype.
    """
    width = _group_layout(scheme, columns, inputs).width
    if triton:
        # There are two dequantised tiles, because the CUDA graphs keep one of their own.
        return 2 * item * min(TRITON_TILE, rows * width), item * (width + rows)
    # A CPU has two float32 copies of the inputs (as given and reordered) and of the outputs (apart and concatenated).
    return CPU_CALL_BYTES, 2 * 4 * (width + rows)


def _group_layout(scheme: QuantScheme, columns: range, inputs: int) -> _GroupLayout:
    size = scheme.group_size(inputs)
    if scheme.act_order and len(columns) < inputs:
        # A shard's columns may belong to any groups. At worst it has some of each, and each needs the most padding.
        num_groups = min(math.ceil(inputs / size), len(columns))
        width = (len(columns) + (RUN - 1) * num_groups) // RUN * RUN
        return _GroupLayout(num_groups, width, is_even=False)
    runs = []  # in each group; the shard may hold only a part of the first and of the last
    for start in range(columns.start // size * size, columns.stop, size):
        held = min(start + size, columns.stop) - max(start, columns.start)
        runs.append(math.ceil(held / RUN))
    return _GroupLayout(len(runs), RUN * sum(runs), is_even=len(set(runs)) == 1)
