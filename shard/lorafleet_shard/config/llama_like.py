"""Reads the fields of config.json that all families share. Each family starts from `llama_like`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lorafleet_shard.config.layer import LayerConfig
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import O_PROJ, QKV
from lorafleet_shard.config.recurrent import RecurrentShape
from lorafleet_shard.errors import ModelError

Config = dict[str, Any]

# Each RoPE type with the parameters that it cannot do without.
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "dynamic": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
}
# Each supported `hidden_act`, and whether it is GELU rather than SiLU.
IS_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}


def attention_biases(config: Config) -> tuple[range, ...]:
    return (QKV, O_PROJ) if config.get("attention_bias") else ()


def positive_number(config: Config, name: str, default: float) -> float:
    if (value := config.get(name)) is None:
        return default
    if type(value) not in (int, float) or not value > 0:
        raise ModelError(f"{name} in config.json is {value!r}; it must be a number above 0")
    return float(value)


def positive_size(config: Config, name: str, fallback: int | None = None) -> int:
    value = fallback if config.get(name) is None else config[name]
    if type(value) is not int or value < 1:
        raise ModelError(f"{name} in config.json is {value!r}; it must be a whole number above 0")
    return value


def require_option(config: Config, name: str, *supported: object) -> None:
    """Refuses any other value of a field. It may be left out."""
    if config.get(name) is not None and config[name] not in supported:
        raise ModelError(f"{name} in config.json is {config[name]!r}; only {supported[0]!r} is supported")


def recurrent_shape(
    config: Config, *, key_heads: str, value_heads: str, key_dim: str, value_dim: str, conv_width: str
) -> RecurrentShape:
    """From the fields with these names."""
    names = (key_heads, value_heads, key_dim, value_dim, conv_width)
    shape = RecurrentShape(*(positive_size(config, name) for name in names))
    if shape.num_value_heads % shape.num_key_heads:
        raise ModelError(
            f"{value_heads} in config.json is {shape.num_value_heads}; "
            f"it must be a multiple of {key_heads}, which is {shape.num_key_heads}"
        )
    if shape.conv_width < 2:
        raise ModelError(f"{conv_width} in config.json is 1; it must be at least 2")
    return shape


def layer_config(config: Config, partial_rope: bool = False) -> LayerConfig:
    """A layer of full attention with these fields. `partial_rope` allows that option."""
    heads = positive_size(config, "num_attention_heads")
    kv_heads = positive_size(config, "num_key_value_heads", heads)
    head_dim = positive_size(config, "head_dim", positive_size(config, "hidden_size") // heads)
    if heads % kv_heads or head_dim % 2:
        raise ModelError(
            f"config.json has {heads} heads of size {head_dim} and {kv_heads} KV heads; "
            "the heads must be a multiple of the KV heads, and their size even"
        )
    rope = rope_parameters(config, positive_size(config, "max_position_embeddings"), head_dim)
    if rope["partial_rotary_factor"] not in (None, 1) and rope["rope_type"] != "proportional" and not partial_rope:
        raise ModelError(f"partial_rotary_factor in config.json is not supported for {config['model_type']}")
    return LayerConfig(
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        intermediate_size=positive_size(config, "intermediate_size"),
        rope_parameters=rope,
    )


def llama_like(config: Config, partial_rope: bool = False) -> ModelConfig:
    """A model of equal Llama layers, from the fields that all families share. `partial_rope` allows that option."""
    layer = layer_config(config, partial_rope)
    rope = layer.rope_parameters
    max_model_len = positive_size(config, "max_position_embeddings")
    if (activation := config.get("hidden_act", "silu")) not in IS_GELU:
        raise ModelError(f"hidden_act {activation!r} in config.json is not supported; these are: {', '.join(IS_GELU)}")
    if rope["rope_type"] == "yarn":  # Qwen's instructions add the scaling and leave max_position_embeddings as it was
        max_model_len = max(max_model_len, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return ModelConfig(
        model_type=config["model_type"],
        layers=(layer,) * positive_size(config, "num_hidden_layers"),
        hidden_size=positive_size(config, "hidden_size"),
        vocab_size=positive_size(config, "vocab_size"),
        max_model_len=max_model_len,
        rms_norm_eps=config.get("rms_norm_eps", 1e-6),
        tie_word_embeddings=bool(config.get("tie_word_embeddings")),
        checkpoint_dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
        use_gelu=IS_GELU[activation],
    )


def rope_parameters(config: Config, max_model_len: int, head_dim: int) -> Config:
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
    rotary_dim = int(head_dim * positive_number(rope, "partial_rotary_factor", 1))
    if rope["rope_type"] == "proportional":  # it turns whole pairs, whatever the factor
        rotary_dim -= rotary_dim % 2
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ModelError(
            f"partial_rotary_factor in config.json makes {rotary_dim} of a head's {head_dim} elements turn"
        )
    if rope["rope_type"] == "longrope":
        for name in ("short_factor", "long_factor"):
            if not isinstance(rope[name], list) or len(rope[name]) != rotary_dim // 2:
                raise ModelError(f"{name} in config.json must be a list of {rotary_dim // 2} numbers")
        rope.setdefault("factor", max_model_len / rope["original_max_position_embeddings"])
    return rope


def with_sliding_window(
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


def text_model(config: Config, family: Callable[[Config], ModelConfig]) -> ModelConfig:
    """The text model inside a class that also takes images or sound. `family` describes its `text_config`."""
    outer_names = ("model_type", "dtype", "torch_dtype", "tie_word_embeddings")
    outer = {name: config[name] for name in outer_names if config.get(name) is not None}
    return replace(family((config.get("text_config") or {}) | outer), is_multimodal=True)
