"""Writes out the noise that the sampling kernels draw and never store, so that the self-check can look at it."""

import triton
import triton.language as tl

from lorafleet_shard.kernels.triton.sampling import uniform


@triton.jit  # type: ignore[untyped-decorator]
def write_noise(seeds: tl.tensor, out: tl.tensor, TILE: tl.constexpr) -> None:
    """Stores the uniform numbers from which `draw_tiles` makes its Gumbel noise.

    Grid: (tiles of TILE tokens, rows).

    seeds:  (rows,)
    out:    (rows, tiles * TILE) float32
    """
    tile = tl.program_id(0)
    row = tl.program_id(1)
    offsets = (row * tl.num_programs(0) + tile) * TILE + tl.arange(0, TILE)
    tl.store(out + offsets, uniform(tl.load(seeds + row), tile, TILE))
