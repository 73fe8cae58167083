"""The families whose MLPs are mixtures of experts, as `families` describes the others."""

from collections.abc import Callable
from dataclasses import replace

from lorafleet_shard.config.experts import DOWN, GATE, UP, Activation, ExpertsConfig, RouterConfig
from lorafleet_shard.config.llama_like import (
    IS_GELU,
    Config,
    attention_biases,
    llama_like,
    positive_number,
    positive_size,
    text_model,
    with_sliding_window,
)
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.errors import ModelError

MIXTRAL_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts_per_tok": 2,
}
MIXTRAL_NAMES = (("block_sparse_moe", "mlp"), ("w1", GATE), ("w3", UP), ("w2", DOWN))
QWEN3_MOE_DEFAULTS = {
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "decoder_sparse_step": 1,
}
QWEN3_VL_MOE_DEFAULTS = {
    "intermediate_size": 5632,
    "num_key_value_heads": 16,
    "max_position_embeddings": 128000,
    "rope_theta": 5e5,
    "moe_intermediate_size": 1408,
    "num_local_experts": 60,
    "num_experts_per_tok": 4,
}
GPT_OSS_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "attention_bias": True,
    "num_experts_per_tok": 4,
}
GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def needs_transformers_class(config: Config) -> bool:
    """Whether it is a Mixtral or a Qwen3-MoE with an option that only its own class has."""
    if config["model_type"] not in ("mixtral", "qwen3_moe"):
        return False
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return (
        config.get("hidden_act", "silu") not in IS_GELU
        or 0 in (config.get("num_experts"), config.get("num_local_experts"))
        or any(fields.get("partial_rotary_factor") not in (None, 1) for fields in (config, rope))
    )


def mixtral(config: Config) -> ModelConfig:
    config = MIXTRAL_DEFAULTS | config | {"layer_types": None}
    base = with_sliding_window(llama_like(config), config, config.get("sliding_window"), slides=lambda layer: True)
    experts = routed_experts(config, base, default_count=8, size_field="intermediate_size")
    return replace(with_experts(base, experts), renamed_modules=MIXTRAL_NAMES)


def qwen3_moe(config: Config) -> ModelConfig:
    """Qwen3's attention. The layers of `mlp_only_layers`, and those between the sparse steps, keep an ordinary MLP."""
    config = QWEN3_MOE_DEFAULTS | config | {"layer_types": None}
    base = replace(llama_like(config), biased_linears=attention_biases(config), use_qk_norm=True)
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    base = with_sliding_window(base, config, window, slides=lambda layer: True)
    experts = routed_experts(config, base, default_count=128, normalize=bool(config.get("norm_topk_prob")))
    step = positive_size(config, "decoder_sparse_step")
    dense_layers = config.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list):
        raise ModelError(f"mlp_only_layers in config.json is {dense_layers!r}; it must be a list of layers")
    return with_experts(base, experts, is_sparse=lambda layer: layer not in dense_layers and (layer + 1) % step == 0)


def qwen3_vl_moe(config: Config) -> ModelConfig:
    """For text it is Qwen3-MoE, with no windows, and with weights that always sum to 1."""

    def text(text_config: Config) -> ModelConfig:
        fixed = {"use_sliding_window": False, "norm_topk_prob": True}
        return qwen3_moe(QWEN3_VL_MOE_DEFAULTS | text_config | fixed)

    return text_model(config, text)


def gpt_oss(config: Config) -> ModelConfig:
    """Its attention has sinks, and a window in every other layer. The router and the experts have biases."""
    config = GPT_OSS_DEFAULTS | config | {"rope_parameters": config.get("rope_parameters") or GPT_OSS_ROPE}
    base = with_sliding_window(
        llama_like(config), config, config["sliding_window"], slides=lambda layer: layer % 2 == 0
    )
    plain = routed_experts(config, base, default_count=128, size_field="intermediate_size")
    experts = replace(
        plain,
        router=replace(plain.router, module="mlp.router"),
        activation=Activation.CLAMPED,
        alpha=positive_number(config, "swiglu_alpha", 1.702),
        limit=positive_number(config, "swiglu_limit", 7),
        transposed=True,
        interleaved=True,
        biased=True,
    )
    model_config = with_experts(base, experts)
    return replace(
        model_config,
        biased_linears=(*attention_biases(config), model_config.parts_named(experts.router.module)),
        attention_sinks=True,
        renamed_modules=(("attn", "self_attn"),),  # as Tinker's adapters have it
    )


def routed_experts(
    config: Config,
    base: ModelConfig,
    default_count: int,
    size_field: str = "moe_intermediate_size",
    top_k_field: str = "num_experts_per_tok",
    normalize: bool = True,
) -> ExpertsConfig:
    """Gated experts behind a softmax router, with the activation of `base`. Their number has two names."""
    count_field = "num_experts" if "num_experts" in config else "num_local_experts"
    count = positive_size(config, count_field, default_count)
    top_k = positive_size(config, top_k_field)
    if top_k > count:
        raise ModelError(f"{top_k_field} in config.json is {top_k}, but a layer has only {count} experts")
    return ExpertsConfig(
        num_experts=count,
        intermediate_size=positive_size(config, size_field),
        router=RouterConfig(top_k=top_k, normalize=normalize),
        activation=Activation.GELU if base.use_gelu else Activation.SILU,
    )


def with_experts(
    model_config: ModelConfig, experts: ExpertsConfig, is_sparse: Callable[[int], bool] = lambda layer: True
) -> ModelConfig:
    """Puts the experts in the MLP's place, in the layers for which `is_sparse` is true."""
    layers = tuple(
        replace(layer, intermediate_size=0, blocks=(*layer.blocks, experts)) if is_sparse(index) else layer
        for index, layer in enumerate(model_config.layers)
    )
    return replace(model_config, layers=layers)
