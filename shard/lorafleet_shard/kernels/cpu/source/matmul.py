"""The base model's products. A tile of sums stays in registers while a panel of weights streams past it."""

from lorafleet_shard.kernels.cpu.source.formats import as_bytes, input_bytes, load_group, load_weights
from lorafleet_shard.kernels.cpu.source.jit import ceil_div, inline, share
from lorafleet_shard.kernels.cpu.source.pointers import Bytes, Floats, Ints, Stored, is_given, prefetch
from lorafleet_shard.kernels.cpu.source.tiles import PANEL, ROWS, Tile, add_outer, count_tiles, with_tile
from lorafleet_shard.kernels.cpu.source.vectors import load, store_some
from lorafleet_shard.quantised.schemes import RUN

CACHE_LINE = 64
LEAD_BYTES = 2048  # how far ahead of the weights in use others are fetched, to cover the memory's latency
FEW_ROWS = 2  # a tile this low has too few sums to hide the latency of adding to each


@inline
def matmul(
    job: int, jobs: int, x: Floats, y: Floats, tokens: int, inputs: int, outputs: int, token_blocks: int,
    panels: Stored, bias: Floats, groups: int, group_ends: Ints, scales: Floats, zeros: Bytes, levels: Floats,
) -> None:  # fmt: skip
    """y (tokens, outputs) = x (tokens, inputs) @ weights.T + bias. A job has some panels and one block of tokens.

    `scales` and `zeros` are (panels, groups, PANEL). Weights that are not quantised are one group.
    """
    panel_shares = jobs // token_blocks
    first_panel, last_panel = share(job % panel_shares, panel_shares, ceil_div(outputs, PANEL))
    first_token, last_token = share(job // panel_shares, token_blocks, tokens)
    tiles = count_tiles(last_token - first_token)
    panel_bytes = inputs * input_bytes(panels)
    # Every tile passes over the panel, and meanwhile fetches its share of the next. So memory never idles.
    fetch_stride = ceil_div(CACHE_LINE, tiles)
    fetch_share = panel_bytes // tiles
    for panel in range(first_panel, last_panel):
        column = panel * PANEL
        codes = as_bytes(panels) + panel * panel_bytes
        weights = (panels, codes, groups, group_ends, scales + groups * column, zeros + groups * column, levels)
        for tile in range(tiles):
            start, stop = share(tile, tiles, last_token - first_token)
            token = first_token + start
            ahead = codes + (LEAD_BYTES + (tiles - 1 + tile) * fetch_share)
            own_x, own_y = x + token * inputs, y + token * outputs
            arguments = (own_x, own_y, inputs, outputs, column, bias, weights, ahead, fetch_stride)
            with_tile(_multiply, stop - start, ROWS, PANEL, arguments)


@inline
def _multiply(
    sums: Tile, x: Floats, y: Floats, inputs: int, outputs: int, column: int, bias: Floats,
    weights: tuple[Stored, Bytes, int, Ints, Floats, Bytes, Floats], ahead: Bytes, fetch_stride: int,
) -> None:  # fmt: skip
    panels, codes, groups, group_ends, scales, zeros, levels = weights
    run_bytes = RUN * input_bytes(panels)
    spare = sums
    start = 0
    for number in range(groups):
        group = load_group(panels, scales + number * PANEL, zeros + number * PANEL)
        for first in range(start, group_ends[number], RUN):
            for _ in range(run_bytes // CACHE_LINE):
                prefetch(ahead)
                ahead = ahead + fetch_stride
            for index in range(RUN):
                sums = add_outer(sums, x + (first + index), inputs, load_weights(panels, codes, index, group, levels))
                if len(sums) <= FEW_ROWS:  # two tiles take turns
                    sums, spare = spare, sums
            codes = codes + run_bytes
        start = group_ends[number]
    for row in range(len(sums)):
        result = sums[row] + spare[row]
        if is_given(bias):
            result = result + load(bias + column, PANEL)
        store_some(y + (row * outputs + column), result, outputs - column)


@inline
def gather(job: int, jobs: int, x: Floats, arranged: Floats, tokens: int, inputs: int, order: Ints, width: int) -> None:
    """arranged (tokens, width) = x (tokens, inputs)[:, order], for weights whose columns were sorted or filled up."""
    start, stop = share(job, jobs, tokens)
    for token in range(start, stop):
        for column in range(width):
            arranged[token * width + column] = x[token * inputs + order[column]]
