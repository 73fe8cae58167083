"""The model families that the fused decoder runs. Each is a function from config.json to a `ModelConfig`.

A family starts from `llama_like`, and says how it departs from that. A field that config.json leaves out has the
default that Transformers gives it.
"""

from collections.abc import Callable
from dataclasses import replace

from lorafleet_shard.config.expert_families import gpt_oss, mixtral, qwen3_moe, qwen3_vl_moe
from lorafleet_shard.config.gemma import (
    gemma2,
    gemma3,
    gemma3_text,
    gemma4,
    gemma4_text,
    gemma4_unified,
    gemma4_unified_text,
)
from lorafleet_shard.config.glm import glm4_moe_lite
from lorafleet_shard.config.llama_like import (
    Config,
    attention_biases,
    llama_like,
    positive_number,
    text_model,
    with_sliding_window,
)
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import DOWN, GATE_UP, QKV
from lorafleet_shard.config.nemotron_h import nemotron_h
from lorafleet_shard.config.qwen3_5 import qwen3_5, qwen3_5_moe, qwen3_5_moe_text, qwen3_5_text
from lorafleet_shard.errors import ModelError

MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def llama(config: Config) -> ModelConfig:
    model_config = llama_like({"max_position_embeddings": 2048} | config)
    mlp_biases = (GATE_UP, DOWN) if config.get("mlp_bias") else ()
    return replace(model_config, biased_linears=attention_biases(config) + mlp_biases)


def mistral(config: Config) -> ModelConfig:
    config = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096} | config
    return with_sliding_window(llama_like(config), config, config["sliding_window"], slides=lambda layer: True)


def ministral3(config: Config) -> ModelConfig:
    """Ministral 3 makes queries longer at later positions, as Llama 4 does, which keeps attention sharp."""
    defaults = {"max_position_embeddings": 262144, "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None}
    config = defaults | config
    model_config = mistral(config | {"rope_parameters": config.get("rope_parameters") or MINISTRAL_ROPE})
    beta = model_config.layers[0].rope_parameters.get("llama_4_scaling_beta")
    if not isinstance(beta, int | float):
        raise ModelError(f"llama_4_scaling_beta in config.json's rope_parameters is {beta!r}; it must be a number")
    return replace(model_config, llama_4_scaling_beta=beta)


def mistral3(config: Config) -> ModelConfig:
    """Mistral Small 3.1 and later, Ministral 3 and Devstral, which all see images too."""
    text_families = {"mistral": mistral, "ministral3": ministral3}
    text_type = (config.get("text_config") or {}).get("model_type", "mistral")
    if text_type not in text_families:
        supported = ", ".join(text_families)
        raise ModelError(f"text_config in config.json has model_type {text_type!r}; these are supported: {supported}")
    return text_model(config, text_families[text_type])


def qwen2(config: Config) -> ModelConfig:
    config = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096} | config
    model_config = replace(llama_like(config), biased_linears=(QKV,))
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    first_sliding = config.get("max_window_layers", 28)
    return with_sliding_window(model_config, config, window, slides=lambda layer: layer >= first_sliding)


def qwen3(config: Config) -> ModelConfig:
    return replace(qwen2({"head_dim": 128} | config), biased_linears=attention_biases(config), use_qk_norm=True)


def qwen3_vl(config: Config) -> ModelConfig:
    """Its RoPE has three axes. For text they all hold the same position, which makes it Qwen3 with no windows."""

    def text(text_config: Config) -> ModelConfig:
        defaults = {"max_position_embeddings": 128000, "rope_theta": 5e5}
        return qwen3(defaults | text_config | {"use_sliding_window": False, "layer_types": None})

    return text_model(config, text)


def phi3(config: Config) -> ModelConfig:
    defaults = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    config = defaults | config
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # Phi-3's earlier names for LongRoPE
        rope["rope_type"] = "longrope"
    model_config = replace(llama_like(config | {"rope_scaling": rope}, partial_rope=True), stacked_checkpoint=True)
    return with_sliding_window(model_config, config, config.get("sliding_window"), slides=lambda layer: True)


def granite(config: Config) -> ModelConfig:
    """Granite multiplies the outputs of attention and of the MLP before it adds them to the residual.

    Dividing the residual by that factor instead gives the same result with no extra work, because the residual is only
    ever read through an RMS norm. The norms' epsilon is scaled to match.
    """
    model_config = llama(config)
    residual_multiplier = positive_number(config, "residual_multiplier", 1)
    return replace(
        model_config,
        embedding_scale=positive_number(config, "embedding_multiplier", 1) / residual_multiplier,
        rms_norm_eps=model_config.rms_norm_eps / residual_multiplier**2,
        attention_scale=positive_number(config, "attention_multiplier", 1),
        logit_scale=1 / positive_number(config, "logits_scaling", 1),
    )


# By config.json's `model_type`, which is each function's name.
FAMILIES: dict[str, Callable[[Config], ModelConfig]] = {
    family.__name__: family
    for family in (
        llama,
        mistral,
        ministral3,
        mistral3,
        qwen2,
        qwen3,
        qwen3_vl,
        qwen3_5_text,
        qwen3_5,
        qwen3_5_moe_text,
        qwen3_5_moe,
        gemma2,
        gemma3_text,
        gemma3,
        gemma4_text,
        gemma4,
        gemma4_unified_text,
        gemma4_unified,
        glm4_moe_lite,
        phi3,
        granite,
        mixtral,
        qwen3_moe,
        qwen3_vl_moe,
        gpt_oss,
        nemotron_h,
    )
}
