"""The bytes that quantised weights and their matmuls take, from the scheme alone."""

import math

from lorafleet_shard.config.quantization import BITS, RUN, QuantScheme

TRITON_TILE = 1 << 26  # how many weights a large matmul dequantises at a time: enough to keep a GPU's GEMM busy
CPU_CALL_BYTES = 8 << 10  # the Python objects of one call


def quantized_bytes(scheme: QuantScheme, rows: int, columns: range, inputs: int) -> int:
    """Of some rows and columns of a matrix that is `inputs` wide. With act-order, it is the most that they can take."""
    groups, width, even = _arranged(scheme, columns, inputs)
    order = 4 * width * (scheme.act_order or width != len(columns))
    row = width * BITS[scheme.kind] // 8 + groups * (4 + scheme.kind.startswith("int"))
    return rows * row + order + (0 if even else 4 * width // RUN)


def matmul_scratch(
    scheme: QuantScheme, rows: int, columns: range, inputs: int, item: int, triton: bool
) -> tuple[int, int]:
    """The bytes that their matmul needs beyond an unquantised one's: in any case, and for each token."""
    width = _arranged(scheme, columns, inputs)[1]
    if triton:  # graphs keep a dequantised tile of their own
        return 2 * item * min(TRITON_TILE, rows * width), item * (width + rows)
    # In float32: the inputs, as given and in order, and the outputs, apart and joined.
    return CPU_CALL_BYTES, 8 * (width + rows)


def _arranged(scheme: QuantScheme, columns: range, inputs: int) -> tuple[int, int, bool]:
    """How many groups the columns are in, how wide they are in whole runs, and whether the groups are equally wide."""
    size = scheme.group_size(inputs)
    if scheme.act_order and len(columns) < inputs:
        groups = min(math.ceil(inputs / size), len(columns))
        return groups, (len(columns) + (RUN - 1) * groups) // RUN * RUN, False
    starts = range(columns.start // size * size, columns.stop, size)
    runs = [math.ceil((min(start + size, columns.stop) - max(start, columns.start)) / RUN) for start in starts]
    return len(runs), RUN * sum(runs), len(set(runs)) == 1
