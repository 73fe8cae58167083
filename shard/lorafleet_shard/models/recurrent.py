"""The recurrent block of gated DeltaNet or Mamba-2, which keeps a state of fixed size in place of a KV cache."""

import torch
from torch import Tensor

from lorafleet_shard.config.modules import NormKind
from lorafleet_shard.config.recurrent import DeltaNetConfig, RecurrentConfig
from lorafleet_shard.kernels import Kernels, Norm, Recurrence
from lorafleet_shard.models.block_weights import BlockWeights


class RecurrentMixer:
    """A `Mixer` over each sequence's state. `Recurrence` says what it computes."""

    def __init__(self, weights: BlockWeights, block: RecurrentConfig) -> None:
        config = weights.config
        shape, heads, keys, values = block.partition(config.shard, config.num_shards)

        def read(name: str, rows: range) -> Tensor:
            return weights.tensor(f"{block.name}.{name}", rows, dtype=torch.float32)

        def read_channels(name: str) -> Tensor:
            """The rows for this shard's queries, keys and values, in that order."""
            stretches = zip(block.first_channels, (keys, keys, values), strict=True)
            return torch.cat([read(name, range(first + own.start, first + own.stop)) for first, own in stretches])

        norm_weight = weights.tensor(f"{block.name}.norm.weight").repeat(block.shape.value_size // block.norm_size)
        self.qkv_proj, self.gates_proj, self.output_proj = (
            weights.linear(config.parts_named(*names)) for names in block.linears
        )
        self.recurrence = Recurrence(
            layer=weights.layer,
            shape=shape,
            delta_rule=isinstance(block, DeltaNetConfig),
            conv_weight=read_channels("conv1d.weight")[:, 0].T.contiguous(),
            conv_bias=read_channels("conv1d.bias") if block.conv_bias else None,
            decay_rates=read("A_log", heads).exp(),
            time_step_bias=read("dt_bias", heads),
            skip=read("D", heads) if "D" in block.head_parameters else None,
            norm=Norm(
                weight=norm_weight[values.start : values.stop].clone(),
                affine_id=config.norm_affine_id(weights.layer, NormKind.QK),
            ),
        )

    def mix(self, x: Tensor, kernels: Kernels) -> Tensor:
        return kernels.recur(kernels.linear(x, self.qkv_proj), kernels.linear(x, self.gates_proj), self.recurrence)
