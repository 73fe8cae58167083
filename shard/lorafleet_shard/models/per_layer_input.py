"""Gemma 4's per-layer inputs: a small vector for each token and layer, which a third block adds to the residual.

The vector is the sum of two things: a projection of the token's ordinary embedding, and its row in a table of the
layer's own. A projection of the residual gates it.
"""

import torch
from torch import Tensor

from lorafleet_shard.config.per_layer_input import GATE, MODEL_PROJECTION, OUTPUT, PER_LAYER_EMBEDDING, PER_LAYER_NORM
from lorafleet_shard.kernels import Kernels, LinearOutput, Norm, normalize
from lorafleet_shard.models.block_weights import BlockWeights


class PerLayerInput:
    """One layer's weights for this. Every shard holds all of them, so the block needs no collective."""

    def __init__(self, weights: BlockWeights, output_norm: Norm) -> None:
        config = weights.config
        size = config.per_layer_input_size
        columns = range(weights.layer * size, (weights.layer + 1) * size)
        table = weights.checkpoint.tensor(f"model.{PER_LAYER_EMBEDDING}.weight", range(config.vocab_size), columns)
        input_norm = weights.norm(f"model.{PER_LAYER_NORM}", config.per_layer_norm_affine_id)
        input_scale = table.new_full((1,), config.hidden_size**-0.5, dtype=torch.float32)
        self.input_proj = weights.linear(config.parts_named(MODEL_PROJECTION))
        self.input_norm = input_norm._replace(input_scale=input_scale)
        self.table = table.mul_(size**0.5)  # (vocab_size, per_layer_input_size)
        self.gate_proj = weights.linear(config.parts_named(GATE))
        self.output_proj = weights.linear(config.parts_named(OUTPUT))
        self.output_norm = output_norm

    def project(self, embeddings: Tensor, kernels: Kernels) -> Tensor:
        """The half of the vector that comes from the embeddings, as (tokens, per_layer_input_size)."""
        return normalize(kernels.linear(embeddings, self.input_proj), self.input_norm, kernels)

    def forward(self, residual: Tensor, projected: Tensor, token_ids: Tensor, kernels: Kernels) -> LinearOutput:
        """The branch to add to the residual. `projected` is from `project`."""
        x = kernels.gate_per_layer_input(kernels.linear(residual, self.gate_proj), projected, self.table, token_ids)
        return LinearOutput(normalize(kernels.linear(x, self.output_proj), self.output_norm, kernels))
