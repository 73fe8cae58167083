"""Multi-head latent attention (MLA), in the form whose KV cache holds only a latent and a RoPE key for each token.

As it is trained, kv_b_proj expands a token's latent into a key and a value for each head. It is linear, so the same
result comes from folding it into the other side (weight absorption):

    query . (K @ latent)       = (K.T @ query) . latent
    sum(weight * V @ latent)   = V @ sum(weight * latent)

K and V are one head's rows of kv_b_proj, plus the LoRA delta of the query's adapter. That is right as long as a
sequence's earlier tokens have the same adapter, which is why an activated LoRA may not change kv_b_proj.
"""

import math

import torch
from torch import Tensor

from lorafleet_shard.config.latent_attention import (
    KV_B_PROJ,
    LATENT,
    NORM_EPS,
    Q_A_PROJ,
    Q_B_PROJ,
    ROPE_KEY,
    LatentAttentionConfig,
)
from lorafleet_shard.config.modules import O_PROJ, QKV, NormKind
from lorafleet_shard.kernels import Kernels, LatentAttention, Norm, normalize
from lorafleet_shard.models.block_weights import BlockWeights


class LatentSelfAttention:
    """A `Mixer` over a paged cache of latents."""

    def __init__(self, weights: BlockWeights, block: LatentAttentionConfig) -> None:
        config = weights.config
        self.query_bottleneck = None
        if block.q_lora_rank:
            q_a_proj = weights.linear(config.parts_named(Q_A_PROJ))
            self.query_bottleneck = q_a_proj, _load_norm(weights, block, NormKind.QUERY_LATENT)
        self.query_proj = weights.linear(config.parts_named(Q_B_PROJ) if block.q_lora_rank else QKV)
        self.latent_proj = weights.linear(config.parts_named(LATENT))
        self.latent_norm = _load_norm(weights, block, NormKind.KV_LATENT)
        self.rope_key_proj = weights.linear(config.parts_named(ROPE_KEY))
        self.attention = _load_attention(weights, block)
        self.output_proj = weights.linear(O_PROJ)

    def mix(self, x: Tensor, kernels: Kernels) -> Tensor:
        latents = normalize(kernels.linear(x, self.latent_proj), self.latent_norm, kernels)
        rope_keys = kernels.linear(x, self.rope_key_proj)
        if self.query_bottleneck:
            q_a_proj, norm = self.query_bottleneck
            x = normalize(kernels.linear(x, q_a_proj), norm, kernels)
        return kernels.attend_latent(kernels.linear(x, self.query_proj), latents, rope_keys, self.attention)


def _load_norm(weights: BlockWeights, block: LatentAttentionConfig, kind: NormKind) -> Norm:
    """The kernels use the model's epsilon. Scaling a norm's input by s is the same as dividing its epsilon by s**2."""
    config = weights.config
    name, _ = block.norms[kind]
    norm = weights.norm(f"model.layers.{weights.layer}.{name}", config.norm_affine_id(weights.layer, kind))
    input_scale = norm.weight.new_full((1,), math.sqrt(config.rms_norm_eps / NORM_EPS), dtype=torch.float32)
    return norm._replace(input_scale=input_scale)


def _load_attention(weights: BlockWeights, block: LatentAttentionConfig) -> LatentAttention:
    config = weights.config
    [part] = config.parts_named(KV_B_PROJ)
    module, rows, columns = config.weight_slice(weights.layer, part)
    matrix = weights.checkpoint.tensor(f"{module}.weight", rows, columns, exact=True)
    head_sizes = [block.qk_nope_head_dim, block.v_head_dim]
    keys, values = matrix.unflatten(0, (-1, sum(head_sizes))).split(head_sizes, 1)
    return LatentAttention(
        layer=weights.layer,
        shape=config.layers[weights.layer].attention_shape,
        scale=config.attention_scale,
        rope_interleave=block.rope_interleave,
        module=config.module_id(weights.layer, part),
        key_weight=keys.clone(memory_format=torch.contiguous_format),
        value_weight=values.mT.clone(memory_format=torch.contiguous_format),
    )
