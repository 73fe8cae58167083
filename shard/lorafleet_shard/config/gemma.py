"""The Gemma families, as `families` describes the others."""

from dataclasses import replace

from lorafleet_shard.config.llama_like import (
    Config,
    attention_biases,
    llama_like,
    positive_number,
    rope_parameters,
    text_model,
    with_sliding_window,
)
from lorafleet_shard.config.model import ModelConfig

GEMMA_DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}


def gemma2(config: Config) -> ModelConfig:
    config = GEMMA_DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0} | config
    return replace(
        _gemma(config, period=2), attn_logit_softcapping=positive_number(config, "attn_logit_softcapping", 0)
    )


def gemma3_text(config: Config) -> ModelConfig:
    """Gemma 3's sliding layers have a RoPE of their own. Older configs and newer ones spell the two differently."""
    config = GEMMA_DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072} | config
    by_layer_type = config.get("rope_parameters") or {}
    full_rope = {
        "rope_scaling": (by_layer_type.get("full_attention") or {}) | (config.get("rope_scaling") or {}),
        "rope_parameters": None,
        "original_max_position_embeddings": None,
    }
    sliding_rope = {
        "rope_theta": config.get("rope_local_base_freq", 1e4),
        "rope_parameters": by_layer_type.get("sliding_attention"),
    }
    model_config = _gemma({"rope_theta": 1e6} | config | full_rope, period=6)
    layers = []
    for layer in model_config.layers:
        rope = rope_parameters(sliding_rope, model_config.max_model_len, layer.head_dim)
        layers.append(replace(layer, rope_parameters=rope) if layer.sliding_window else layer)
    return replace(model_config, layers=tuple(layers), use_qk_norm=True)


def gemma3(config: Config) -> ModelConfig:
    """The text model of the sizes that also see images."""
    return text_model(config, gemma3_text)


def _gemma(config: Config, period: int) -> ModelConfig:
    """Of each `period` layers, the last has full attention and the others have a sliding window."""
    base = llama_like(config | {"hidden_act": config.get("hidden_activation") or "gelu_pytorch_tanh"})
    if period > 2:  # only Gemma 3 reads this field
        period = int(positive_number(config, "sliding_window_pattern", period))
    return replace(
        with_sliding_window(base, config, config["sliding_window"], slides=lambda layer: (layer + 1) % period > 0),
        biased_linears=attention_biases(config),
        norm_weight_offset=1,
        sandwich_norms=True,
        embedding_scale=base.hidden_size**0.5,
        attention_scale=positive_number(config, "query_pre_attn_scalar", 256) ** -0.5,
        final_logit_softcapping=positive_number(config, "final_logit_softcapping", 0),
    )
