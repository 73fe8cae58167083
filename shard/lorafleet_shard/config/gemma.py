"""The Gemma families, as `families` describes the others."""

from collections.abc import Callable
from dataclasses import replace

from lorafleet_shard.config.blocks import BlockConfig
from lorafleet_shard.config.expert_families import routed_experts
from lorafleet_shard.config.experts import ExpertsConfig
from lorafleet_shard.config.layer import LayerConfig
from lorafleet_shard.config.llama_like import (
    Config,
    attention_biases,
    layer_config,
    llama_like,
    positive_number,
    positive_size,
    rope_parameters,
    text_model,
    with_sliding_window,
)
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.per_layer_input import PerLayerInputConfig
from lorafleet_shard.errors import ModelError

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
GEMMA4_DEFAULTS = GEMMA_DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}
GEMMA4_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
GEMMA4_PLACEHOLDERS = {"image_token_id": 258880, "audio_token_id": 258881, "video_token_id": 258884}
LAYER_OVERRIDES = {"head_dim", "num_key_value_heads"}  # what `per_layer_config` may say of a layer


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


def gemma4_text(config: Config) -> ModelConfig:
    """Gemma 4's full layers have wider heads. Its small sizes have per-layer inputs, and share keys and values."""
    config = GEMMA4_DEFAULTS | config
    if config.get("use_bidirectional_attention") == "all":
        raise ModelError("use_bidirectional_attention in config.json makes it an encoder, which cannot generate")
    base = _gemma(config | {"rope_parameters": None, "sliding_window_pattern": 6}, period=6)
    blocks: list[BlockConfig] = []
    if config["hidden_size_per_layer_input"]:
        size = positive_size(config, "hidden_size_per_layer_input")
        blocks.append(PerLayerInputConfig(size=size, vocab_size=base.vocab_size, num_layers=base.num_hidden_layers))
        if config["vocab_size_per_layer_input"] != base.vocab_size:
            raise ModelError(
                "vocab_size_per_layer_input in config.json differs from vocab_size, which is not supported"
            )
    if config.get("enable_moe_block"):
        blocks.append(_gemma4_experts(config, base))
    windows = [layer.sliding_window for layer in base.layers]
    windows[-1] = 0  # as in Transformers, whatever `layer_types` says
    layers = [
        replace(_gemma4_layer(config, index, window), blocks=tuple(blocks)) for index, window in enumerate(windows)
    ]
    return replace(
        base,
        layers=_with_kv_sharing(layers, config),
        norm_weight_offset=0,
        attention_scale=1,
        use_qk_norm=True,
        use_value_norm=True,
        layer_scalars=True,
    )


def gemma4(config: Config) -> ModelConfig:
    return _gemma4_wrapper(config, gemma4_text)


def gemma4_unified_text(config: Config) -> ModelConfig:
    """Gemma 4 12B, which has other defaults, and neither per-layer inputs nor experts."""
    defaults = {"max_position_embeddings": 262144, "sliding_window": 1024}
    return gemma4_text(defaults | config | {"hidden_size_per_layer_input": 0, "enable_moe_block": False})


def gemma4_unified(config: Config) -> ModelConfig:
    return _gemma4_wrapper(config, gemma4_unified_text)


def _gemma4_wrapper(config: Config, text_family: Callable[[Config], ModelConfig]) -> ModelConfig:
    """The wrapper embeds the placeholders for images and sound as padding, even where none follow."""
    padding = (config.get("text_config") or {}).get("pad_token_id") or 0
    placeholders = [config.get(name, default) for name, default in GEMMA4_PLACEHOLDERS.items()]
    embedded_as = tuple((token, padding) for token in placeholders if token is not None)
    return replace(text_model(config, text_family), embedded_as=embedded_as)


def _gemma4_experts(config: Config, base: ModelConfig) -> ExpertsConfig:
    """They run beside the MLP; see `models.experts.ExpertsBesideMLP`."""
    experts = routed_experts(config, base, positive_size(config, "num_experts"), top_k_field="top_k_experts")
    router = replace(
        experts.router, module="router.proj", input_scale="router.scale", expert_scales="router.per_expert_scale"
    )
    return replace(experts, module="experts", router=router)


def _gemma4_layer(config: Config, index: int, window: int) -> LayerConfig:
    """Transformers first gave the full layers' sizes fields of their own, and now saves them in `per_layer_config`."""
    values_from_keys = bool(config.get("attention_k_eq_v")) and not window
    overrides = {}
    if "per_layer_config" in config:
        by_layer = {int(layer): fields for layer, fields in (config["per_layer_config"] or {}).items()}
        overrides = by_layer.get(index, {})
    elif not window:
        overrides["head_dim"] = config.get("global_head_dim", 512)
        if values_from_keys and config.get("num_global_key_value_heads"):
            overrides["num_key_value_heads"] = config["num_global_key_value_heads"]
    if unknown := overrides.keys() - LAYER_OVERRIDES:
        raise ModelError(
            f"per_layer_config in config.json gives a layer its own {min(unknown)}, which is not supported"
        )
    kind = "sliding_attention" if window else "full_attention"
    if not (rope := (config.get("rope_parameters") or GEMMA4_ROPE).get(kind)):
        raise ModelError(f"rope_parameters in config.json has no entry for {kind}")
    layer = layer_config(config | overrides | {"rope_parameters": rope, "rope_scaling": None})
    return replace(layer, sliding_window=window, values_from_keys=values_from_keys)


def _with_kv_sharing(layers: list[LayerConfig], config: Config) -> tuple[LayerConfig, ...]:
    """Each of the last `num_kv_shared_layers` reads the keys and values of the last layer of its kind before those."""
    num_sharing = positive_size(config, "num_kv_shared_layers") if config.get("num_kv_shared_layers") else 0
    result = layers[: max(0, len(layers) - num_sharing)]
    source_by_window = {layer.sliding_window: index for index, layer in enumerate(result)}
    widening = 2 if config.get("use_double_wide_mlp") else 1
    for layer in layers[len(result) :]:
        source = source_by_window.get(layer.sliding_window)
        if source is None or layers[source] != layer:
            raise ModelError("num_kv_shared_layers in config.json leaves a layer with no earlier one of its kind")
        mlp_size = widening * layer.intermediate_size
        result.append(replace(layer, kv_source=source, values_from_keys=False, intermediate_size=mlp_size))
    return tuple(result)


def _gemma(config: Config, period: int) -> ModelConfig:
    """Of each `period` layers, the last has full attention and the others have a sliding window."""
    base = llama_like(config | {"hidden_act": config.get("hidden_activation") or "gelu_pytorch_tanh"})
    if period > 2:  # Gemma 2 does not read this field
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
