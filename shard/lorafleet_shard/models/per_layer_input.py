"""Gemma 4's per-layer inputs: a small vector for each token and layer, which a third sub-block adds to the residual.

The vector is the sum of two things: a projection of the token's ordinary embedding, and its row in a table of the
layer's own. A projection of the residual gates it.
"""

from dataclasses import dataclass

from torch import Tensor

from lorafleet_shard.kernels import Kernels, Linear, LinearOutput, Norm, normalize


@dataclass(frozen=True)
class PerLayerInput:
    """One layer's weights for this. Every shard holds all of them, so the sub-block needs no collective."""

    input_proj: Linear  # this layer's stretch of per_layer_model_projection
    input_norm: Norm
    table: Tensor  # (vocab_size, per_layer_input_size), already scaled
    gate_proj: Linear
    output_proj: Linear
    output_norm: Norm

    def project(self, embeddings: Tensor, kernels: Kernels) -> Tensor:
        """The half of the vector that comes from the embeddings, as (tokens, per_layer_input_size)."""
        return normalize(kernels.linear(embeddings, self.input_proj), self.input_norm, kernels)

    def forward(self, residual: Tensor, projected: Tensor, token_ids: Tensor, kernels: Kernels) -> LinearOutput:
        """The branch to add to the residual. `projected` is from `project`."""
        x = kernels.gate_per_layer_input(kernels.linear(residual, self.gate_proj), projected, self.table, token_ids)
        return LinearOutput(normalize(kernels.linear(x, self.output_proj), self.output_norm, kernels))
