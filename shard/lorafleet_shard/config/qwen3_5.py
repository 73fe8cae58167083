"""Qwen3.5, in which most layers have gated DeltaNet in place of attention, and the rest have gated attention."""

from dataclasses import replace

from lorafleet_shard.config.expert_families import routed_experts, with_experts
from lorafleet_shard.config.experts import SharedExpertConfig
from lorafleet_shard.config.llama_like import (
    Config,
    attention_biases,
    llama_like,
    positive_size,
    recurrent_shape,
    require_option,
    text_model,
)
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import MTP_PREFIX
from lorafleet_shard.config.recurrent import DeltaNetConfig
from lorafleet_shard.errors import ModelError

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
MOE_DEFAULTS = {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts_per_tok": 8,
}
FULL = "full_attention"
LINEAR = "linear_attention"


def qwen3_5(config: Config) -> ModelConfig:
    return text_model(config, qwen3_5_text)


def qwen3_5_text(config: Config) -> ModelConfig:
    """Its RoPE has three axes. For text they all hold the same position, which makes it the usual RoPE."""
    config = DEFAULTS | config
    require_option(config, "hidden_act", "silu", "swish")
    require_option(config, "output_gate_type", "silu", "swish")
    require_option(config, "attn_output_gate", True)
    model_config = llama_like(config, partial_rope=True)
    shape = recurrent_shape(
        config,
        key_heads="linear_num_key_heads",
        value_heads="linear_num_value_heads",
        key_dim="linear_key_head_dim",
        value_dim="linear_value_head_dim",
        conv_width="linear_conv_kernel_dim",
    )
    full = replace(model_config.layers[0], gated_attention=True)
    layers = {FULL: full, LINEAR: full.with_recurrent_block(DeltaNetConfig(shape))}
    return replace(
        model_config,
        layers=tuple(layers[kind] for kind in _layer_types(config, model_config.num_hidden_layers)),
        biased_linears=attention_biases(config),
        use_qk_norm=True,
        norm_weight_offset=1,
        skipped_prefixes=(MTP_PREFIX,),
    )


def qwen3_5_moe(config: Config) -> ModelConfig:
    return text_model(config, qwen3_5_moe_text)


def qwen3_5_moe_text(config: Config) -> ModelConfig:
    """Every layer has routed experts, and a shared one whose output has a gate."""
    config = MOE_DEFAULTS | config
    shared_size = positive_size(config, "shared_expert_intermediate_size")
    model_config = qwen3_5_text(config | {"intermediate_size": shared_size})
    shared = SharedExpertConfig("mlp.shared_expert", shared_size, gate="mlp.shared_expert_gate")
    return with_experts(model_config, replace(routed_experts(config, model_config, default_count=256), shared=shared))


def _layer_types(config: Config, num_layers: int) -> list[str]:
    interval = positive_size(config, "full_attention_interval", 4)
    kinds = config.get("layer_types") or [LINEAR if (index + 1) % interval else FULL for index in range(num_layers)]
    if not isinstance(kinds, list) or len(kinds) != num_layers or any(kind not in (FULL, LINEAR) for kind in kinds):
        raise ModelError(f"layer_types in config.json must give {LINEAR} or {FULL} for each layer")
    if FULL not in kinds:
        raise ModelError(f"layer_types in config.json has no {FULL}; a model with no such layer is not supported")
    return kinds
