"""How an adapter lies in the pool.

An adapter is a run of tiles, each `rank` x `width` elements, spread over equal pages. For each
module that it changes come the tiles of A, then those of B with the scale multiplied in, both
ordered by (rank block, column). As in PEFT's files, a tile of A is (rank, width) and one of B is
(width, rank), so packing transposes nothing. Its table has a line for each module of the model:
(first tile of A, first tile of B, rank blocks). No blocks means that it leaves that module alone.
Whatever else it changes follows the tiles; see `packed.PackedHeader`.
"""

import math
from dataclasses import dataclass

from lorafleet_proto import MAX_ADDED_TOKENS, MAX_RANK
from lorafleet_shard.config.model import ModelConfig

CPU_VECTOR = 32  # a multiple of each CPU target's panel, which is what the kernels read from a tile at once


@dataclass(frozen=True)
class LoRALayout:
    rank: int
    width: int
    page_tiles: int

    @property
    def page_elements(self) -> int:
        return self.page_tiles * self.rank * self.width

    def columns(self, size: int) -> int:
        return math.ceil(size / self.width)

    def pages(self, model_config: ModelConfig, rank: int) -> int:
        """For an adapter of this rank on every module."""
        columns = sum(self.columns(size) for shape in model_config.shapes for size in shape)
        return math.ceil(model_config.layers * columns * math.ceil(rank / self.rank) / self.page_tiles)

    def max_pages(self, model_config: ModelConfig) -> int:
        """The highest rank everywhere, every site, and both tables replaced."""
        end = (model_config.vocab + MAX_ADDED_TOKENS + MAX_RANK) * (model_config.hidden + MAX_RANK + 4) + 6 * self.width
        return self.pages(model_config, MAX_RANK + 16) + math.ceil(2 * end / self.page_elements)


def choose_lora_layout(model_config: ModelConfig, triton: bool) -> LoRALayout:
    """The same for all shards of a group, since the router keeps one ledger of pages."""
    parts = model_config.group
    sizes = [size for part in parts for shape in part.shapes for size in shape]
    if triton:  # the widest tile that pads by a quarter at most; tl.dot needs a rank of 16
        fitting = (w for w in (256, 128) if sum(-size % w for size in sizes) <= sum(sizes) / 4)
        rank = 16
        width = next(fitting, 64)
    else:  # whole vectors, with no padding unless the model has odd sizes
        common = math.gcd(*sizes)
        rank = 1
        width = common if common % CPU_VECTOR == 0 else CPU_VECTOR
    # A rank-16 adapter takes 32 to 64 pages: little is lost in the last one, and page tables stay short.
    tiles = max(LoRALayout(rank, width, 1).pages(part, 16) for part in parts)
    return LoRALayout(rank, width, 1 << max(0, tiles.bit_length() - 6))
