"""The model families that the fused decoder runs. Each is a function from config.json to a `ModelConfig`.

A family starts from `_llama_like`, and says how it departs from that. A field that config.json leaves out has the
default that Transformers gives it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lorafleet_shard.config.layer import LayerConfig
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import DOWN, GATE_UP, O_PROJ, QKV
from lorafleet_shard.errors import ModelError

Config = dict[str, Any]

# Each RoPE type with the parameters that it cannot do without.
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "dynamic": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("short_factor",),
}
# Each supported `hidden_act`, and whether it is GELU rather than SiLU.
IS_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}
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


def llama(config: Config) -> ModelConfig:
    model_config = _llama_like({"max_position_embeddings": 2048} | config)
    mlp_biases = (GATE_UP, DOWN) if config.get("mlp_bias") else ()
    return replace(model_config, biased_linears=_attention_biases(config) + mlp_biases)


def mistral(config: Config) -> ModelConfig:
    config = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096} | config
    return _with_sliding_window(_llama_like(config), config, config["sliding_window"], slides=lambda layer: True)


def qwen2(config: Config) -> ModelConfig:
    config = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096} | config
    model_config = replace(_llama_like(config), biased_linears=(QKV,))
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    first_sliding = config.get("max_window_layers", 28)
    return _with_sliding_window(model_config, config, window, slides=lambda layer: layer >= first_sliding)


def qwen3(config: Config) -> ModelConfig:
    return replace(qwen2({"head_dim": 128} | config), biased_linears=_attention_biases(config), use_qk_norm=True)


def gemma2(config: Config) -> ModelConfig:
    config = GEMMA_DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0} | config
    return replace(_gemma(config, period=2), attn_logit_softcapping=_number(config, "attn_logit_softcapping", 0))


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
        rope = _rope(sliding_rope, model_config.max_model_len, layer.head_dim)
        layers.append(replace(layer, rope_parameters=rope) if layer.sliding_window else layer)
    return replace(model_config, layers=tuple(layers), use_qk_norm=True)


def gemma3(config: Config) -> ModelConfig:
    """The text model of the sizes that also see images."""
    outer_names = ("model_type", "dtype", "torch_dtype", "tie_word_embeddings")
    outer = {name: config[name] for name in outer_names if name in config}
    return gemma3_text((config.get("text_config") or {}) | outer)


def phi3(config: Config) -> ModelConfig:
    defaults = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    config = defaults | config
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # Phi-3's earlier names for LongRoPE
        rope["rope_type"] = "longrope"
    model_config = replace(_llama_like(config | {"rope_scaling": rope}, partial_rope=True), stacked_checkpoint=True)
    return _with_sliding_window(model_config, config, config.get("sliding_window"), slides=lambda layer: True)


def granite(config: Config) -> ModelConfig:
    """Granite multiplies the outputs of attention and of the MLP before it adds them to the residual.

    Dividing the residual by that factor instead gives the same result with no extra work, because the residual is only
    ever read through an RMS norm. The norms' epsilon is scaled to match.
    """
    model_config = llama(config)
    residual_multiplier = _number(config, "residual_multiplier", 1)
    return replace(
        model_config,
        embedding_scale=_number(config, "embedding_multiplier", 1) / residual_multiplier,
        rms_norm_eps=model_config.rms_norm_eps / residual_multiplier**2,
        attention_scale=_number(config, "attention_multiplier", 1),
        logit_scale=1 / _number(config, "logits_scaling", 1),
    )


# By config.json's `model_type`, which is each function's name.
FAMILIES: dict[str, Callable[[Config], ModelConfig]] = {
    family.__name__: family for family in (llama, mistral, qwen2, qwen3, gemma2, gemma3_text, gemma3, phi3, granite)
}


def _gemma(config: Config, period: int) -> ModelConfig:
    """Of each `period` layers, the last has full attention and the others have a sliding window."""
    base = _llama_like(config | {"hidden_act": config.get("hidden_activation") or "gelu_pytorch_tanh"})
    if period > 2:  # only Gemma 3 reads this field
        period = int(_number(config, "sliding_window_pattern", period))
    return replace(
        _with_sliding_window(base, config, config["sliding_window"], slides=lambda layer: (layer + 1) % period > 0),
        biased_linears=_attention_biases(config),
        norm_weight_offset=1,
        sandwich_norms=True,
        embedding_scale=base.hidden_size**0.5,
        attention_scale=_number(config, "query_pre_attn_scalar", 256) ** -0.5,
        final_logit_softcapping=_number(config, "final_logit_softcapping", 0),
    )


def _attention_biases(config: Config) -> tuple[range, ...]:
    return (QKV, O_PROJ) if config.get("attention_bias") else ()


def _number(config: Config, name: str, default: float) -> float:
    if (value := config.get(name)) is None:
        return default
    if type(value) not in (int, float) or not value > 0:
        raise ModelError(f"{name} in config.json is {value!r}; it must be a number above 0")
    return float(value)


def _llama_like(config: Config, partial_rope: bool = False) -> ModelConfig:
    """A model of equal Llama layers, from the fields that all families share. `partial_rope` allows that option."""

    def size(name: str, fallback: int | None = None) -> int:
        value = fallback if config.get(name) is None else config[name]
        if type(value) is not int or value < 1:
            raise ModelError(f"{name} in config.json is {value!r}; it must be a whole number above 0")
        return value

    hidden_size = size("hidden_size")
    heads = size("num_attention_heads")
    num_layers = size("num_hidden_layers")
    kv_heads = size("num_key_value_heads", heads)
    head_dim = size("head_dim", hidden_size // heads)
    if heads % kv_heads or head_dim % 2:
        raise ModelError(
            f"config.json has {heads} heads of size {head_dim} and {kv_heads} KV heads; "
            "the heads must be a multiple of the KV heads, and their size even"
        )
    max_model_len = size("max_position_embeddings")
    if (activation := config.get("hidden_act", "silu")) not in IS_GELU:
        raise ModelError(f"hidden_act {activation!r} in config.json is not supported; these are: {', '.join(IS_GELU)}")
    rope = _rope(config, max_model_len, head_dim)
    if rope["partial_rotary_factor"] not in (None, 1) and not partial_rope:
        raise ModelError(f"partial_rotary_factor in config.json is not supported for {config['model_type']}")
    if rope["rope_type"] == "longrope":  # past this length, Transformers rotates all earlier positions by other angles
        max_model_len = min(max_model_len, rope["original_max_position_embeddings"])
    if rope["rope_type"] == "yarn":  # Qwen's instructions add the scaling and leave max_position_embeddings as it was
        max_model_len = max(max_model_len, int(rope["original_max_position_embeddings"] * rope["factor"]))
    layer = LayerConfig(
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        intermediate_size=size("intermediate_size"),
        rope_parameters=rope,
    )
    return ModelConfig(
        model_type=config["model_type"],
        layers=(layer,) * num_layers,
        hidden_size=hidden_size,
        vocab_size=size("vocab_size"),
        max_model_len=max_model_len,
        rms_norm_eps=config.get("rms_norm_eps", 1e-6),
        tie_word_embeddings=bool(config.get("tie_word_embeddings")),
        checkpoint_dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
        use_gelu=IS_GELU[activation],
    )


def _rope(config: Config, max_model_len: int, head_dim: int) -> Config:
    """Checked RoPE parameters with their defaults, from any of the places where config.json may have them."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope: Config = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "original_max_position_embeddings": max_model_len,
        "partial_rotary_factor": config.get("partial_rotary_factor"),
    } | {name: value for name, value in given.items() if value is not None}
    if original := config.get("original_max_position_embeddings"):  # Phi-3's place for it, which others heed too
        rope["original_max_position_embeddings"] = original
    if rope["rope_type"] not in ROPE_TYPES:
        raise ModelError(f"RoPE type {rope['rope_type']!r} is not supported; these are: {', '.join(ROPE_TYPES)}")
    if missing := [name for name in ROPE_TYPES[rope["rope_type"]] if name not in rope]:
        raise ModelError(f"RoPE type {rope['rope_type']!r} needs {', '.join(missing)} in config.json")
    rotary_dim = int(head_dim * _number(rope, "partial_rotary_factor", 1))
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ModelError(
            f"partial_rotary_factor in config.json makes {rotary_dim} of a head's {head_dim} elements turn"
        )
    if rope["rope_type"] == "longrope":
        if not isinstance(rope["short_factor"], list) or len(rope["short_factor"]) != rotary_dim // 2:
            raise ModelError(f"short_factor in config.json must be a list of {rotary_dim // 2} numbers")
        rope.setdefault("factor", max_model_len / rope["original_max_position_embeddings"])
    return rope


def _with_sliding_window(
    model_config: ModelConfig, config: Config, window: int | None, slides: Callable[[int], bool]
) -> ModelConfig:
    """Gives the window to the layers that `layer_types` says slide. Without that field, `slides` says which do."""
    indexes = range(model_config.num_hidden_layers)
    kinds = config.get("layer_types") or ["sliding_attention" if slides(i) else "full_attention" for i in indexes]
    if len(kinds) != len(indexes) or not set(kinds) <= {"sliding_attention", "full_attention"}:
        raise ModelError("layer_types in config.json must give sliding_attention or full_attention for each layer")
    layers = tuple(
        replace(layer, sliding_window=window or 0) if kind == "sliding_attention" else layer
        for layer, kind in zip(model_config.layers, kinds, strict=True)
    )
    return replace(model_config, layers=layers)
