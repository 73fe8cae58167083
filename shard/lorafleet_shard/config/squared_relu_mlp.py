"""The sizes of Nemotron-H's MLP, which has no gate, and which `models.squared_relu_mlp` runs."""

from dataclasses import dataclass

from lorafleet_shard.config.blocks import BlockContext, ProjectionSpec
from lorafleet_shard.config.tensor_parallel import divide_aligned

UP = "mixer.up_proj"
DOWN = "mixer.down_proj"


@dataclass(frozen=True)
class SquaredReluMLPConfig:
    """A `BlockConfig`. Shards divide its columns, as they do a Llama's."""

    size: int

    linears = ((UP,), (DOWN,))

    def projections(self, context: BlockContext) -> dict[str, ProjectionSpec]:
        hidden = range(context.hidden_size)
        own = self._columns(context)
        return {
            UP: ProjectionSpec(f"layers.{context.layer}.{UP}", hidden, own),
            DOWN: ProjectionSpec(f"layers.{context.layer}.{DOWN}", own, hidden, row_parallel=True),
        }

    def tensor_shapes(self, context: BlockContext) -> dict[str, tuple[int, ...]]:
        return {}

    def weight_bytes(self, context: BlockContext, item: int) -> int:
        return 0

    def activation_elements(self, context: BlockContext) -> int:
        """The output of `up_proj`, and its LoRA delta."""
        return 2 * len(self._columns(context))

    def _columns(self, context: BlockContext) -> range:
        return divide_aligned(self.size, context.num_shards)[context.shard]
