"""The two blocks of a Llama's layer: attention, and a gated MLP.

Tensor parallelism follows Megatron-LM. `qkv_proj` and `gate_up_proj` are column-parallel: each shard computes some of
their outputs. `o_proj` and `down_proj` are row-parallel: each shard takes those same outputs as its inputs, and one
all-reduce sums the results. So a layer costs two collectives.
"""

import torch
from torch import Tensor

from lorafleet_shard.config.modules import DOWN, GATE_UP, O_PROJ, QKV, SINKS, NormKind
from lorafleet_shard.config.tensors import qk_norms
from lorafleet_shard.kernels import Attention, Kernels, LinearOutput, Norm
from lorafleet_shard.models.block_weights import BlockWeights


class SelfAttention:
    """A `Mixer` over the paged KV cache."""

    def __init__(self, weights: BlockWeights) -> None:
        config = weights.config
        index = weights.layer
        layer = config.layers[index]
        qk_norm = None
        if norms := [weights.tensor(f"{name}.weight") for name in qk_norms(config, index)]:
            weight = torch.stack([norms[0], norms[-1]])  # with KV sharing, the second is never read
            qk_norm = Norm(weight + config.norm_weight_offset, config.norm_affine_id(index, NormKind.QK))
        sinks = weights.tensor(SINKS, config.partitions[index].heads).float() if config.attention_sinks else None
        self.qkv_proj = weights.linear(QKV)
        self.attention = Attention(
            layer=index if layer.kv_source is None else layer.kv_source,
            shape=layer.attention_shape,
            sliding_window=layer.sliding_window,
            scale=config.attention_scale or layer.head_dim**-0.5,
            softcap=config.attn_logit_softcapping,
            qk_norm=qk_norm,
            value_norm=config.use_value_norm,
            shares_kv=layer.kv_source is not None,
            sinks=sinks,
        )
        self.output_proj = weights.linear(O_PROJ)

    def mix(self, x: Tensor, kernels: Kernels) -> Tensor:
        return kernels.attend(kernels.linear(x, self.qkv_proj), self.attention)


class GatedAttention(SelfAttention):
    """A `Mixer` whose q_proj also gives a gate for each head's output, as in Qwen3.5."""

    def mix(self, x: Tensor, kernels: Kernels) -> Tensor:
        shape = self.attention.shape
        projected = kernels.linear(x, self.qkv_proj)
        attended = kernels.attend(LinearOutput(kernels.drop_gates(projected, shape)), self.attention)
        return kernels.apply_gates(projected, attended, shape)


class GatedMLP:
    """A `FeedForward` of SwiGLU or GeGLU."""

    def __init__(self, weights: BlockWeights, gate_up: range = GATE_UP, down: range = DOWN) -> None:
        self.gate_up_proj = weights.linear(gate_up)
        self.down_proj = weights.linear(down)

    def forward(self, x: Tensor, kernels: Kernels) -> LinearOutput:
        return kernels.linear(kernels.gated_linear(x, self.gate_up_proj), self.down_proj)
