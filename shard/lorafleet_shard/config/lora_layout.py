"""How an adapter's weights lie in the LoRA pool, which is paged as in S-LoRA so that ranks can be mixed.

An adapter is a sequence of tiles, each of `rank` x `width` elements, which is spread over pages of equal size. For each
target module come the tiles of A, then those of B with the scaling multiplied in, both ordered by (rank block, column).
As in PEFT's files, a tile of A is (rank, width) and one of B is (width, rank), so packing transposes nothing.

An adapter's module table has an entry for each module of the model: (first tile of A, first tile of B, rank blocks).
With no rank blocks, it leaves that module alone. Whatever else it changes follows the tiles; see `PackedHeader`.

A projection of routed experts has one entry for them all. Its tiles are ordered by (expert, rank block, column).
"""

import math
from dataclasses import dataclass

from lorafleet_proto import MAX_ADDED_TOKENS, MAX_RANK
from lorafleet_shard.config.model import ModelConfig

# In elements. It is a multiple of every CPU target's panel, which is what the kernels read from a tile at once.
CPU_VECTOR = 32
MOST_EXPERT_PAGES = 512  # of an adapter with rank 16 on all routed experts; each slot has a page table to hold them


@dataclass(frozen=True)
class LoRALayout:
    """The sizes of the pool's tiles and pages. One layout serves every layer, whatever its shapes."""

    rank: int  # how much of an adapter's rank one tile holds; that is one rank block
    width: int  # how many of a projection's inputs or outputs one tile holds
    page_tiles: int  # the tiles in a page

    @property
    def page_elements(self) -> int:
        return self.page_tiles * self.rank * self.width

    def columns(self, size: int) -> int:
        """How many tiles side by side cover `size` inputs or outputs."""
        return math.ceil(size / self.width)

    def pages(self, model_config: ModelConfig, rank: int) -> int:
        """The pages of an adapter with this rank on every module but the routed experts."""
        columns = sum(map(self.columns, _projection_sizes(model_config)))
        return math.ceil(columns * math.ceil(rank / self.rank) / self.page_tiles)

    def expert_pages(self, model_config: ModelConfig, rank: int) -> int:
        """The further pages for this rank on each projection of every routed expert."""
        columns = sum(
            own.num_experts * (self.columns(len(own.inputs)) + self.columns(len(own.outputs)))
            for own in model_config.expert_modules.values()
        )
        return math.ceil(columns * math.ceil(rank / self.rank) / self.page_tiles)

    def max_pages(self, model_config: ModelConfig) -> int:
        """The pages of the largest adapter: the highest rank everywhere, every affine, and a new embedding and head."""
        rows = model_config.vocab_size + MAX_ADDED_TOKENS + MAX_RANK
        # For each of the two: its rows, its LoRA, a few values for each token, and padding between those tensors.
        table_elements = rows * (model_config.hidden_size + MAX_RANK + 4) + 6 * self.width
        lora_pages = self.pages(model_config, MAX_RANK + 16)  # the extra rank leaves room for the affines
        lora_pages += self.expert_pages(model_config, MAX_RANK)
        return lora_pages + math.ceil(2 * table_elements / self.page_elements)


def choose_lora_layout(model_config: ModelConfig, triton: bool) -> LoRALayout:
    """The layout is the same for all shards, since the router allocates each page for all of them at once."""
    shards = model_config.all_shards
    sizes = [size for shard in shards for size in _projection_sizes(shard)]
    for shard in shards:
        sizes += [len(side) for own in shard.expert_modules.values() for side in (own.inputs, own.outputs)]
    if triton:
        rank = 16  # the smallest dimension that tl.dot takes
        # Take the widest tile whose padding adds no more than a quarter to an adapter's size.
        fitting = (width for width in (256, 128) if sum(-size % width for size in sizes) <= sum(sizes) / 4)
        width = next(fitting, 64)
    else:
        rank = 1
        # Take a whole number of vectors. Unless the model has odd sizes, no tile then needs padding.
        # A router's few outputs take one tile whatever its width, and must not make all the others narrow.
        # Nor must those of a recurrent block's gates, which have one for each head.
        heads = {shape.num_value_heads for shard in shards for shape in shard.recurrent_shapes.values()}
        divisor = math.gcd(*(size for size in sizes if size >= CPU_VECTOR and size not in heads))
        width = divisor if divisor and divisor % CPU_VECTOR == 0 else CPU_VECTOR
    # A page has the power of two of tiles with which a rank-16 adapter takes 32 to 64 pages. Little is then lost in the
    # last page, and page tables stay short.
    single_tiles = LoRALayout(rank, width, page_tiles=1)
    tiles = max(single_tiles.pages(shard, rank=16) for shard in shards)
    expert_tiles = max(single_tiles.expert_pages(shard, rank=16) for shard in shards)
    page_shift = max(tiles.bit_length() - 6, (expert_tiles // MOST_EXPERT_PAGES).bit_length())
    return LoRALayout(rank, width, page_tiles=1 << page_shift)


def _projection_sizes(model_config: ModelConfig) -> list[int]:
    """The inputs and the outputs of every projection in every layer."""
    return [size for layer in model_config.projection_shapes for shape in layer for size in shape]
