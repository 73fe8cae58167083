"""The sizes and tensors of Gemma 4's per-layer inputs, which `models.per_layer_input` runs."""

from dataclasses import dataclass

from lorafleet_shard.config.blocks import BlockContext, ProjectionSpec

GATE = "per_layer_input_gate"
OUTPUT = "per_layer_projection"
# These three are modules of the whole model. Each layer has its own stretch of the first two.
MODEL_PROJECTION = "per_layer_model_projection"
PER_LAYER_EMBEDDING = "embed_tokens_per_layer"
PER_LAYER_NORM = "per_layer_projection_norm"


@dataclass(frozen=True)
class PerLayerInputConfig:
    """A `BlockConfig`. Every shard holds the whole block."""

    size: int
    vocab_size: int
    num_layers: int

    linears = ((GATE,), (OUTPUT,), (MODEL_PROJECTION,))

    def projections(self, context: BlockContext) -> dict[str, ProjectionSpec]:
        hidden = range(context.hidden_size)
        own = range(self.size)
        return {
            GATE: ProjectionSpec(f"layers.{context.layer}.{GATE}", hidden, own),
            OUTPUT: ProjectionSpec(f"layers.{context.layer}.{OUTPUT}", own, hidden),
            MODEL_PROJECTION: ProjectionSpec(MODEL_PROJECTION, hidden, own, first_row=context.layer * self.size),
        }

    def tensor_shapes(self, context: BlockContext) -> dict[str, tuple[int, ...]]:
        return {
            f"model.{PER_LAYER_EMBEDDING}.weight": (self.vocab_size, self.num_layers * self.size),
            f"model.{PER_LAYER_NORM}.weight": (self.size,),
        }

    def weight_bytes(self, context: BlockContext, item: int) -> int:
        return item * self.vocab_size * self.size

    def activation_elements(self, context: BlockContext) -> int:
        """All layers' inputs, which are computed first, and three temporaries as wide as one."""
        return (self.num_layers + 3) * self.size
