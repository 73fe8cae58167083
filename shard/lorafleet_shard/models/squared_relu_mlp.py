"""Nemotron-H's MLP: down(relu(up(x)) squared), with no gate."""

from torch import Tensor

from lorafleet_shard.kernels import Kernels, LinearOutput
from lorafleet_shard.models.block_weights import BlockWeights


class SquaredReluMLP:
    """A `FeedForward`."""

    def __init__(self, weights: BlockWeights, up: range, down: range) -> None:
        self.up_proj = weights.linear(up)
        self.down_proj = weights.linear(down)

    def forward(self, x: Tensor, kernels: Kernels) -> LinearOutput:
        return kernels.linear(kernels.squared_relu(kernels.linear(x, self.up_proj)), self.down_proj)
