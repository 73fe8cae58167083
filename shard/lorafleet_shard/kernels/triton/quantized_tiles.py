"""The tile sizes and the grid of the GEMM with fused dequantisation, which serves 2 to FUSED_TOKENS tokens.

A program dequantises each of its weights once for all its tokens, so a tile holds as many tokens as registers allow.
The sizes come from the compiler's counts of instructions, registers and shared memory. None has been timed on a GPU.
"""

import math
from typing import NamedTuple

FUSED_TOKENS = 256  # for more tokens, the weight is dequantised into a dense copy for an ordinary GEMM
WARPS_TO_FILL_GPU = 2048  # about 16 for each multiprocessor of an H100
# A split covers at least this many columns for each token. Its float32 sums then take no more than 4-bit codes do.
MIN_SPLIT_COLUMNS_PER_TOKEN = 8
MIN_SPLIT_COLUMNS = 512  # so that a program's loop is long enough to overlap its loads


class Tile(NamedTuple):
    """The shape of one program of `quantized.packed_matrix`."""

    tokens: int
    rows: int  # of the weight, which are outputs; a warp takes 16
    columns: int  # of the weight, in one iteration of the loop over K
    warps: int


HALF_PRECISION_TILES = (
    Tile(tokens=16, rows=64, columns=128, warps=4),
    Tile(tokens=32, rows=64, columns=128, warps=4),
    Tile(tokens=64, rows=128, columns=128, warps=8),
    Tile(tokens=128, rows=128, columns=64, warps=8),
)
# Exact float32 cannot use the tensor cores, and holds its operands in registers.
FLOAT32_TILES = (
    Tile(tokens=16, rows=32, columns=64, warps=4),
    Tile(tokens=64, rows=32, columns=64, warps=4),
)


def choose_tile(tokens: int, itemsize: int) -> Tile:
    """The smallest tile that holds the tokens, or else the largest. `itemsize` is the bytes in an activation."""
    tiles = HALF_PRECISION_TILES if itemsize == 2 else FLOAT32_TILES
    return next((tile for tile in tiles if tile.tokens >= tokens), tiles[-1])


def grid(tile: Tile, tokens: int, rows: int, width: int) -> tuple[int, int, int]:
    """(token tiles, row tiles, splits) for a weight of (rows, width).

    Where the tiles alone would not fill a GPU, the columns are split too (split-K).
    """
    token_tiles = math.ceil(tokens / tile.tokens)
    row_tiles = math.ceil(rows / tile.rows)
    warps_per_split = max(1, token_tiles) * row_tiles * tile.warps  # a step may want no token's output
    min_split_columns = max(MIN_SPLIT_COLUMNS, MIN_SPLIT_COLUMNS_PER_TOKEN * token_tiles * tile.tokens)
    splits = min(WARPS_TO_FILL_GPU // warps_per_split, width // min_split_columns)
    return token_tiles, row_tiles, max(1, splits)
