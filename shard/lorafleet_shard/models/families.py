"""From a model's config.json to its description. A field left out has the default that Transformers gives it."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorafleet_shard.errors import ModelError
from lorafleet_shard.models.description import DOWN, GATE_UP, OUT, QKV, Description

Config = dict[str, Any]

# Each RoPE type with the parameters that it cannot do without.
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "dynamic": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}


def llama(config: Config) -> Description:
    attention = (QKV, OUT) if config.get("attention_bias") else ()
    mlp = (GATE_UP, DOWN) if config.get("mlp_bias") else ()
    return replace(_plain({"max_position_embeddings": 2048} | config), biased=attention + mlp)


def mistral(config: Config) -> Description:
    config = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096} | config
    model = _plain(config)
    return replace(model, windows=_windows(config, config["sliding_window"], first=0))


def qwen2(config: Config) -> Description:
    config = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096} | config
    model = _plain(config)
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    return replace(model, biased=(QKV,), windows=_windows(config, window, config.get("max_window_layers", 28)))


def qwen3(config: Config) -> Description:
    biased = (QKV, OUT) if config.get("attention_bias") else ()
    return replace(qwen2({"head_dim": 128} | config), biased=biased, qk_norm=True)


FAMILIES: dict[str, Callable[[Config], Description]] = {f.__name__: f for f in (llama, mistral, qwen2, qwen3)}


def describe(folder: Path) -> Description:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    family = config.get("model_type") if isinstance(config, dict) else None
    if not isinstance(family, str) or family not in FAMILIES:
        raise ModelError(f"model_type {family!r} in {path} is not supported; these are: {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise ModelError(f"{path} has a quantization_config; quantised models are not supported")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ModelError(f"hidden_act {config['hidden_act']!r} in {path} is not supported; only silu is")
    return FAMILIES[family](config)


def _plain(config: Config) -> Description:
    def size(name: str, fallback: int | None = None) -> int:
        value = fallback if config.get(name) is None else config[name]
        if type(value) is not int or value < 1:
            raise ModelError(f"{name} in config.json is {value!r}; it must be a whole number above 0")
        return value

    hidden, heads, layers = size("hidden_size"), size("num_attention_heads"), size("num_hidden_layers")
    kv_heads, head_size = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
    if heads % kv_heads or head_size % 2:
        raise ModelError(
            f"config.json has {heads} heads of size {head_size} and {kv_heads} KV heads; "
            "the heads must be a multiple of the KV heads, and their size even"
        )
    context = size("max_position_embeddings")
    rope = _rope(config, context)
    if rope["rope_type"] == "yarn":  # Qwen's instructions add the scaling and leave max_position_embeddings as it was
        context = max(context, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return Description(
        family=config["model_type"],
        layers=layers,
        hidden=hidden,
        ffn=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocab=size("vocab_size"),
        context=context,
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope=rope,
        tied=bool(config.get("tie_word_embeddings")),
        saved_dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
        windows=(0,) * layers,
    )


def _rope(config: Config, context: int) -> Config:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope: Config = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "original_max_position_embeddings": context,
        "partial_rotary_factor": config.get("partial_rotary_factor"),
    } | {name: value for name, value in given.items() if value is not None}
    if rope["rope_type"] not in ROPE_TYPES:
        raise ModelError(f"RoPE type {rope['rope_type']!r} is not supported; these are: {', '.join(ROPE_TYPES)}")
    if missing := [name for name in ROPE_TYPES[rope["rope_type"]] if name not in rope]:
        raise ModelError(f"RoPE type {rope['rope_type']!r} needs {', '.join(missing)} in config.json")
    if rope["partial_rotary_factor"] not in (None, 1):
        raise ModelError("partial_rotary_factor in config.json is not supported")
    return rope


def _windows(config: Config, window: int | None, first: int) -> tuple[int, ...]:
    """`layer_types` says which layers slide; without it, those from `first` on do."""
    layers = range(config["num_hidden_layers"])
    kinds = config.get("layer_types") or ["sliding_attention" if i >= first else "full_attention" for i in layers]
    if len(kinds) != len(layers) or not set(kinds) <= {"sliding_attention", "full_attention"}:
        raise ModelError("layer_types in config.json must give sliding_attention or full_attention for each layer")
    return tuple(window or 0 if kind == "sliding_attention" else 0 for kind in kinds)
