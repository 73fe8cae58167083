"""From a model's config.json to its description. A field left out has the default that Transformers gives it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lorafleet_shard.config.model import DOWN, GATE_UP, OUT, QKV, ModelConfig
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
GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}
GEMMA = {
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
    attention = (QKV, OUT) if config.get("attention_bias") else ()
    mlp = (GATE_UP, DOWN) if config.get("mlp_bias") else ()
    return replace(_plain({"max_position_embeddings": 2048} | config), biased=attention + mlp)


def mistral(config: Config) -> ModelConfig:
    config = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096} | config
    model_config = _plain(config)
    return replace(model_config, windows=_windows(config, config["sliding_window"], lambda layer: True))


def qwen2(config: Config) -> ModelConfig:
    config = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096} | config
    model_config = _plain(config)
    first = config.get("max_window_layers", 28)
    window = config["sliding_window"] if config.get("use_sliding_window") else None
    return replace(model_config, biased=(QKV,), windows=_windows(config, window, lambda layer: layer >= first))


def qwen3(config: Config) -> ModelConfig:
    biased = (QKV, OUT) if config.get("attention_bias") else ()
    return replace(qwen2({"head_dim": 128} | config), biased=biased, qk_norm=True)


def gemma2(config: Config) -> ModelConfig:
    config = GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0} | config
    return replace(_gemma(config, period=2), attention_cap=_number(config, "attn_logit_softcapping", 0))


def gemma3_text(config: Config) -> ModelConfig:
    config = GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072} | config
    ropes = config.get("rope_parameters") or {}
    thetas = {"rope_theta": config.get("rope_local_base_freq", 1e4)}
    full = (ropes.get("full_attention") or {}) | (config.get("rope_scaling") or {})
    unread = {"rope_parameters": None, "original_max_position_embeddings": None}
    model_config = _gemma({"rope_theta": 1e6} | config | {"rope_scaling": full} | unread, period=6)
    window_rope = _rope(
        thetas | {"rope_parameters": ropes.get("sliding_attention")}, model_config.context, model_config.head_size
    )
    return replace(model_config, qk_norm=True, window_rope=window_rope)


def gemma3(config: Config) -> ModelConfig:
    """The text model of the sizes that also see images."""
    outer = {
        name: config[name] for name in ("model_type", "dtype", "torch_dtype", "tie_word_embeddings") if name in config
    }
    return gemma3_text((config.get("text_config") or {}) | outer)


def phi3(config: Config) -> ModelConfig:
    defaults = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    config = defaults | config
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its earlier names
        rope["rope_type"] = "longrope"
    model_config = _plain(config | {"rope_scaling": rope}, partial_rope=True)
    return replace(
        model_config, joined=True, windows=_windows(config, config.get("sliding_window"), lambda layer: True)
    )


def granite(config: Config) -> ModelConfig:
    """It scales each branch. Dividing the residual by that instead is the same, as only a norm's epsilon can tell."""
    model_config = llama(config)
    branch = _number(config, "residual_multiplier", 1)
    return replace(
        model_config,
        embedding_scale=_number(config, "embedding_multiplier", 1) / branch,
        norm_eps=model_config.norm_eps / branch**2,
        attention_scale=_number(config, "attention_multiplier", 1),
        logit_scale=1 / _number(config, "logits_scaling", 1),
    )


FAMILIES: dict[str, Callable[[Config], ModelConfig]] = {
    family.__name__: family for family in (llama, mistral, qwen2, qwen3, gemma2, gemma3_text, gemma3, phi3, granite)
}


def _gemma(config: Config, period: int) -> ModelConfig:
    """The last layer of each `period` sees everything."""
    model_config = _plain(config | {"hidden_act": config.get("hidden_activation") or "gelu_pytorch_tanh"})
    if period > 2:
        period = int(_number(config, "sliding_window_pattern", period))
    return replace(
        model_config,
        biased=(QKV, OUT) if config.get("attention_bias") else (),
        windows=_windows(config, config["sliding_window"], lambda layer: (layer + 1) % period > 0),
        norm_offset=1,
        branch_norms=True,
        embedding_scale=model_config.hidden**0.5,
        attention_scale=_number(config, "query_pre_attn_scalar", 256) ** -0.5,
        logit_cap=_number(config, "final_logit_softcapping", 0),
    )


def _number(config: Config, name: str, unset: float) -> float:
    if (value := config.get(name)) is None:
        return unset
    if type(value) not in (int, float) or not value > 0:
        raise ModelError(f"{name} in config.json is {value!r}; it must be a number above 0")
    return float(value)


def _plain(config: Config, partial_rope: bool = False) -> ModelConfig:
    def size(name: str, fallback: int | None = None) -> int:
        value = fallback if config.get(name) is None else config[name]
        if type(value) is not int or value < 1:
            raise ModelError(f"{name} in config.json is {value!r}; it must be a whole number above 0")
        return value

    hidden = size("hidden_size")
    heads = size("num_attention_heads")
    layers = size("num_hidden_layers")
    kv_heads = size("num_key_value_heads", heads)
    head_size = size("head_dim", hidden // heads)
    if heads % kv_heads or head_size % 2:
        raise ModelError(
            f"config.json has {heads} heads of size {head_size} and {kv_heads} KV heads; "
            "the heads must be a multiple of the KV heads, and their size even"
        )
    context = size("max_position_embeddings")
    if (activation := config.get("hidden_act", "silu")) not in GELU:
        raise ModelError(f"hidden_act {activation!r} in config.json is not supported; these are: {', '.join(GELU)}")
    rope = _rope(config, context, head_size)
    if rope["partial_rotary_factor"] not in (None, 1) and not partial_rope:
        raise ModelError(f"partial_rotary_factor in config.json is not supported for {config['model_type']}")
    if rope["rope_type"] == "longrope":  # past this length, Transformers turns all earlier positions by other angles
        context = min(context, rope["original_max_position_embeddings"])
    if rope["rope_type"] == "yarn":  # Qwen's instructions add the scaling and leave max_position_embeddings as it was
        context = max(context, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return ModelConfig(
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
        gelu=GELU[activation],
    )


def _rope(config: Config, context: int, head_size: int) -> Config:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope: Config = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "original_max_position_embeddings": context,
        "partial_rotary_factor": config.get("partial_rotary_factor"),
    } | {name: value for name, value in given.items() if value is not None}
    if original := config.get("original_max_position_embeddings"):  # Phi-3's place for it, which others heed too
        rope["original_max_position_embeddings"] = original
    if rope["rope_type"] not in ROPE_TYPES:
        raise ModelError(f"RoPE type {rope['rope_type']!r} is not supported; these are: {', '.join(ROPE_TYPES)}")
    if missing := [name for name in ROPE_TYPES[rope["rope_type"]] if name not in rope]:
        raise ModelError(f"RoPE type {rope['rope_type']!r} needs {', '.join(missing)} in config.json")
    turning = int(head_size * _number(rope, "partial_rotary_factor", 1))
    if turning % 2 or not 0 < turning <= head_size:
        raise ModelError(f"partial_rotary_factor in config.json makes {turning} of a head's {head_size} elements turn")
    if rope["rope_type"] == "longrope":
        if not isinstance(rope["short_factor"], list) or len(rope["short_factor"]) != turning // 2:
            raise ModelError(f"short_factor in config.json must be a list of {turning // 2} numbers")
        rope.setdefault("factor", context / rope["original_max_position_embeddings"])
    return rope


def _windows(config: Config, window: int | None, slides: Callable[[int], bool]) -> tuple[int, ...]:
    """`layer_types` says which layers slide; without it, `slides` does."""
    layers = range(config["num_hidden_layers"])
    kinds = config.get("layer_types") or ["sliding_attention" if slides(i) else "full_attention" for i in layers]
    if len(kinds) != len(layers) or not set(kinds) <= {"sliding_attention", "full_attention"}:
        raise ModelError("layer_types in config.json must give sliding_attention or full_attention for each layer")
    return tuple(window or 0 if kind == "sliding_attention" else 0 for kind in kinds)
