"""How a product with packed weights is cut into programs, for 2 to 256 tokens.

A program dequantises each of its weights once for all its tokens, so a tile holds as many tokens as registers allow.
The sizes come from the compiler's counts of instructions, registers and shared memory. None has been timed on a GPU.
"""

import math
from typing import NamedTuple

FUSED_TOKENS = 256
WANTED_WARPS = 2048  # about 16 for each multiprocessor of an H100
# A split covers at least this many columns for each token. Its float32 sums then take no more than 4-bit codes do.
SPLIT_COLUMNS_PER_TOKEN = 8
LEAST_SPLIT_COLUMNS = 512  # so that a program's loop is long enough to overlap its loads


class Tile(NamedTuple):
    tokens: int
    rows: int  # of the weights; a warp takes 16
    columns: int  # in one turn of the loop
    warps: int


HALF_TILES = (Tile(16, 64, 128, 4), Tile(32, 64, 128, 4), Tile(64, 128, 128, 8), Tile(128, 128, 64, 8))
# Exact float32 cannot use the matrix units, and holds its operands in registers.
FLOAT_TILES = (Tile(16, 32, 64, 4), Tile(64, 32, 64, 4))


def choose_tile(tokens: int, itemsize: int) -> Tile:
    """The smallest that holds the tokens, or else the largest."""
    tiles = HALF_TILES if itemsize == 2 else FLOAT_TILES
    return next((tile for tile in tiles if tile.tokens >= tokens), tiles[-1])


def grid(tile: Tile, tokens: int, rows: int, width: int) -> tuple[int, int, int]:
    """(token tiles, row tiles, splits of the columns). Columns are split where the tiles alone would not fill a GPU."""
    token_tiles = math.ceil(tokens / tile.tokens)
    row_tiles = math.ceil(rows / tile.rows)
    wanted = WANTED_WARPS // (max(1, token_tiles) * row_tiles * tile.warps)  # a step may want no token's output
    least_columns = max(LEAST_SPLIT_COLUMNS, SPLIT_COLUMNS_PER_TOKEN * token_tiles * tile.tokens)
    return token_tiles, row_tiles, max(1, min(wanted, width // least_columns))
