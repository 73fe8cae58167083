"""The bytes that a packed matrix takes, from its scheme alone."""

import math

from lorafleet_shard.quantised.schemes import BITS, RUN, Scheme

# How many weights a product dequantises at a time: what fits a CPU's cache, and what keeps a GPU's GEMM busy.
CPU_TILE, TRITON_TILE = 1 << 19, 1 << 26
CPU_TILE_BYTES = 12  # for each weight of a tile: its code, its index, its value and its spread-out scale


def packed_bytes(scheme: Scheme, rows: int, columns: range, inputs: int) -> int:
    """Of some rows and columns of a matrix that is `inputs` wide. With act-order, it is the most that they can take."""
    size = scheme.group_size(inputs)
    if scheme.act_order and len(columns) < inputs:
        groups = min(math.ceil(inputs / size), len(columns))
        width, even = (len(columns) + (RUN - 1) * groups) // RUN * RUN, False
    else:
        starts = range(columns.start // size * size, columns.stop, size)
        runs = [math.ceil((min(start + size, columns.stop) - max(start, columns.start)) / RUN) for start in starts]
        groups, width, even = len(runs), RUN * sum(runs), len(set(runs)) == 1
    order = 4 * width * (scheme.act_order or width != len(columns))
    row = width * BITS[scheme.kind] // 8 + groups * (4 + scheme.kind.startswith("int"))
    return rows * row + order + (0 if even else 4 * width // RUN)
