"""GLM-4.7-Flash, whose layers have latent attention, and experts in all but the first."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lorafleet_shard.config.expert_families import with_experts
from lorafleet_shard.config.experts import Activation, ExpertsConfig, SharedExpertConfig
from lorafleet_shard.config.latent_attention import LATENT, Q_A_PROJ, ROPE_KEY, LatentAttentionConfig
from lorafleet_shard.config.llama_like import Config, llama_like, positive_number, positive_size
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import O_PROJ
from lorafleet_shard.config.sigmoid_router import sigmoid_router
from lorafleet_shard.errors import ModelError

DEFAULTS = {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "rope_interleave": True,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}
# Transformers takes each of these for the other field, and lets it win.
ALIASES = {"head_dim": "qk_rope_head_dim", "num_local_experts": "n_routed_experts"}


def glm4_moe_lite(config: Config) -> ModelConfig:
    """To the kernels, latent attention has one KV head, which is the latent followed by the RoPE key."""
    config = DEFAULTS | config
    config |= {name: config[alias] for alias, name in ALIASES.items() if alias in config}
    attention = _latent_attention(config)
    model_config = llama_like(config | {"head_dim": attention.qk_rope_head_dim})
    layer = replace(
        model_config.layers[0],
        num_key_value_heads=1,
        head_dim=attention.kv_lora_rank + attention.qk_rope_head_dim,
        latent_size=attention.kv_lora_rank,
        blocks=(attention,),
    )
    num_layers = model_config.num_hidden_layers
    model_config = replace(
        model_config,
        layers=(layer,) * num_layers,
        rms_norm_eps=positive_number(config, "rms_norm_eps", model_config.rms_norm_eps),
        attention_scale=_attention_scale(attention, layer.rope_parameters),
        skipped_prefixes=(f"layers.{num_layers}.",),  # an extra layer for multi-token prediction
    )
    model_config = _with_experts(model_config, config)
    if not config.get("attention_bias"):
        return model_config
    biased = [name for name in (Q_A_PROJ, LATENT, ROPE_KEY) if name in model_config.projections]
    return replace(model_config, biased_linears=(O_PROJ, *map(model_config.parts_named, biased)))


def _latent_attention(config: Config) -> LatentAttentionConfig:
    num_heads = positive_size(config, "num_attention_heads")
    if config["num_key_value_heads"] != num_heads:
        raise ModelError(f"num_key_value_heads in config.json must be {num_heads}: latent attention has no groups")
    return LatentAttentionConfig(
        num_heads=num_heads,
        q_lora_rank=0 if config["q_lora_rank"] is None else positive_size(config, "q_lora_rank"),
        kv_lora_rank=positive_size(config, "kv_lora_rank"),
        qk_nope_head_dim=positive_size(config, "qk_nope_head_dim"),
        qk_rope_head_dim=positive_size(config, "qk_rope_head_dim"),
        v_head_dim=positive_size(config, "v_head_dim"),
        rope_interleave=bool(config["rope_interleave"]),
    )


def _with_experts(model_config: ModelConfig, config: Config) -> ModelConfig:
    num_layers = model_config.num_hidden_layers
    kinds = config.get("mlp_layer_types") or ["dense"] + ["sparse"] * (num_layers - 1)
    if len(kinds) != num_layers or any(kind not in ("dense", "sparse") for kind in kinds):
        raise ModelError("mlp_layer_types in config.json must give dense or sparse for each layer")
    num_experts = positive_size(config, "n_routed_experts")
    size = positive_size(config, "moe_intermediate_size")
    experts = ExpertsConfig(
        num_experts=num_experts,
        intermediate_size=size,
        router=sigmoid_router(config, num_experts, module="mlp.gate"),
        activation=Activation.GELU if model_config.use_gelu else Activation.SILU,
        shared=SharedExpertConfig("mlp.shared_experts", size * positive_size(config, "n_shared_experts")),
    )
    return with_experts(model_config, experts, is_sparse=lambda layer: kinds[layer] == "sparse")


def _attention_scale(attention: LatentAttentionConfig, rope: Mapping[str, Any]) -> float:
    """With YaRN's `mscale_all_dim`, whole queries and keys grow, and not only their parts that have RoPE."""
    magnitude = 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        magnitude += 0.1 * rope["mscale_all_dim"] * math.log(max(rope.get("factor", 1), 1))
    return magnitude**2 / math.sqrt(attention.qk_nope_head_dim + attention.qk_rope_head_dim)
