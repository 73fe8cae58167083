"""How a kind of block that a Llama lacks describes itself, so that checkpoints, adapters and the budget can follow.

A Llama's layer has two blocks: attention and a gated MLP. Each further kind, such as `per_layer_input`, has a frozen
dataclass here in `config` that is a `BlockConfig`, and a module of the same name in `models` that loads and runs it.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol


class BlockContext(NamedTuple):
    """Where a block is: in which layer of a model of which width, and on which shard."""

    layer: int
    hidden_size: int
    shard: int
    num_shards: int


class ProjectionSpec(NamedTuple):
    """A linear projection that adapters may target, and the part of it that one shard holds.

    A column-parallel projection has its outputs divided among the shards, and a row-parallel one its inputs.
    """

    module: str  # as the checkpoint and adapters name it, without their prefixes: "layers.0.mlp.up_proj"
    inputs: range
    outputs: range
    first_row: int = 0  # where several projections are one module, the row of its weight at which this one starts
    row_parallel: bool = False
    dequantized: bool = False  # the block holds it in the model's dtype, even if the model is quantised


ABSENT = ProjectionSpec("", inputs=range(0), outputs=range(0))  # in a layer that lacks a projection that others have


class BlockConfig(Protocol):
    """The sizes of one block. They are those of the whole model, even in a shard's config."""

    @property
    def linears(self) -> tuple[tuple[str, ...], ...]:
        """Names for its projections, unique in the model, grouped by matmul. A group has up to three of one input."""

    def projections(self, context: BlockContext) -> Mapping[str, ProjectionSpec]:
        """By those names. They get LoRA, DoRA, quantisation and their place in the budget as a Llama's do."""

    def tensor_shapes(self, context: BlockContext) -> Mapping[str, tuple[int, ...]]:
        """Its other tensors in the whole checkpoint, by their full names."""

    def weight_bytes(self, context: BlockContext, item: int) -> int:
        """What the shard holds of those, apart from norms. `item` is the bytes in an element of the model's dtype."""

    def activation_elements(self, context: BlockContext) -> int:
        """The most that it holds at once for each token, beyond tensors as wide as the hidden state."""
