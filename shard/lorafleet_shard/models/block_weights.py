"""What a block needs to load its part of one layer: linear layers, norms and plain tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.kernels import Linear, LinearMethod, Norm
from lorafleet_shard.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class BlockWeights:
    """Reads this shard's weights of one layer from the checkpoint."""

    config: ModelConfig
    checkpoint: Checkpoint
    linear_method: LinearMethod
    layer: int

    def tensor(self, name: str, *ranges: range, dtype: torch.dtype | None = None) -> Tensor:
        """By its name within the layer."""
        return self.checkpoint.tensor(f"model.layers.{self.layer}.{name}", *ranges, dtype=dtype)

    def linear(self, parts: range) -> Linear:
        """Fuses these projections, such as `QKV` or those from `ModelConfig.parts_named`, into one linear layer."""
        config = self.config
        slices = [config.weight_slice(self.layer, part) for part in config.parts_in(self.layer, parts)]
        bias = None
        if parts in config.biased_linears and config.adds_bias(self.layer, parts):
            bias = torch.cat([self.checkpoint.tensor(f"{module}.bias", rows) for module, rows, _ in slices])
        return Linear(
            matmul=self.checkpoint.matmul(slices, bias, self.linear_method),
            first_module=config.module_id(self.layer, parts.start),
            output_sizes=tuple(len(weight_slice.rows) for weight_slice in slices),
        )

    def norm(self, module: str, affine_id: int) -> Norm:
        """By its full name."""
        return Norm(self.checkpoint.tensor(f"{module}.weight") + self.config.norm_weight_offset, affine_id)
