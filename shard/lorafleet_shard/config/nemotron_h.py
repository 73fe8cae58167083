"""Nemotron-H, each of whose layers is a norm and one block: Mamba-2, attention with no RoPE, an MLP or experts."""

import math
from dataclasses import replace

from lorafleet_shard.config.experts import Activation, ExpertsConfig, LatentConfig, SharedExpertConfig
from lorafleet_shard.config.layer import LayerConfig
from lorafleet_shard.config.llama_like import Config, llama_like, positive_size, recurrent_shape, require_option
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import EMBEDDING, FINAL_NORM, MTP_PREFIX
from lorafleet_shard.config.recurrent import Mamba2Config
from lorafleet_shard.config.sigmoid_router import sigmoid_router
from lorafleet_shard.config.squared_relu_mlp import SquaredReluMLPConfig
from lorafleet_shard.errors import ModelError

DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "n_groups": 8,
    "mamba_num_heads": 128,
    "ssm_state_size": 128,
    "mamba_head_dim": 64,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "intermediate_size": 21504,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
}
# Earlier names of some fields. As in Transformers, they win over today's.
EARLIER_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}
# Each kind of layer has a letter in `hybrid_override_pattern`, and these names in `layers_block_type`.
MAMBA = "M"
ATTENTION = "*"
MLP = "-"
EXPERTS = "E"
LETTERS = {
    "linear_attention": MAMBA,
    "mamba": MAMBA,
    "full_attention": ATTENTION,
    "attention": ATTENTION,
    "mlp": MLP,
    "moe": EXPERTS,
}
INFINITY = (math.inf, {"__float__": "Infinity"})  # as Transformers 4 and 5 write it


def nemotron_h(config: Config) -> ModelConfig:
    config = DEFAULTS | config | {name: config[earlier] for earlier, name in EARLIER_NAMES.items() if earlier in config}
    require_option(config, "mamba_hidden_act", "silu", "swish")
    require_option(config, "mlp_hidden_act", "relu2")
    # Transformers keeps to other limits in a prompt and not while it decodes, so they have no one right answer.
    require_option(config, "time_step_limit", *([0, infinity] for infinity in INFINITY))
    pattern = _pattern(config)
    model_config = llama_like(config | {"num_hidden_layers": len(pattern), "hidden_act": "silu"})
    attention = replace(model_config.layers[0], intermediate_size=0, rope_parameters={})
    layers = {kind: _layer(kind, config, attention) for kind in set(pattern)}
    model_config = replace(
        model_config,
        layers=tuple(layers[kind] for kind in pattern),
        rms_norm_eps=config["layer_norm_epsilon"],
        tie_word_embeddings=False,  # Transformers ties nothing in this family, whatever the config says
        one_block_layers=True,
        skipped_prefixes=(MTP_PREFIX,),
        module_names={EMBEDDING: "embeddings", FINAL_NORM: "norm_f"},
    )
    biased: list[tuple[str, ...]] = []
    if config.get("use_bias") and MAMBA in pattern:
        biased += Mamba2Config.linears
    if config.get("mlp_bias") and MLP in pattern:
        biased += SquaredReluMLPConfig.linears
    if config.get("mlp_bias") and EXPERTS in pattern:
        _router, *shared_and_latent = _experts(config).linears
        biased += shared_and_latent
    return replace(model_config, biased_linears=tuple(model_config.parts_named(*names) for names in biased))


def _layer(kind: str, config: Config, attention: LayerConfig) -> LayerConfig:
    if kind == MAMBA:
        shape = recurrent_shape(
            config,
            key_heads="n_groups",
            value_heads="mamba_num_heads",
            key_dim="ssm_state_size",
            value_dim="mamba_head_dim",
            conv_width="conv_kernel",
        )
        return attention.with_recurrent_block(Mamba2Config(shape, conv_bias=bool(config["use_conv_bias"])))
    if kind == MLP:
        mlp = SquaredReluMLPConfig(positive_size(config, "intermediate_size"))
        return replace(attention.without_attention(), blocks=(mlp,))
    if kind == EXPERTS:
        return replace(attention.without_attention(), blocks=(_experts(config),))
    return attention


def _experts(config: Config) -> ExpertsConfig:
    latent = None
    if config.get("moe_latent_size") is not None:
        size = positive_size(config, "moe_latent_size")
        latent = LatentConfig(size, input_module="mixer.fc1_latent_proj", output_module="mixer.fc2_latent_proj")
    num_experts = positive_size(config, "n_routed_experts")
    shared_size = positive_size(config, "moe_shared_expert_intermediate_size")
    return ExpertsConfig(
        num_experts=num_experts,
        intermediate_size=positive_size(config, "moe_intermediate_size"),
        router=sigmoid_router(config, num_experts, module="mixer.gate"),
        activation=Activation.RELU_SQUARED,
        shared=SharedExpertConfig("mixer.shared_experts", shared_size, squared_relu=True),
        latent=latent,
        module="mixer.experts",
    )


def _pattern(config: Config) -> str:
    """A letter for each layer."""
    name = next((name for name in ("layer_types", "layers_block_type") if config.get(name)), "hybrid_override_pattern")
    kinds = config.get(name)
    if not isinstance(kinds, str | list):
        raise ModelError("config.json must give each layer's kind, in layers_block_type or hybrid_override_pattern")
    letters = {letter: letter for letter in LETTERS.values()} if isinstance(kinds, str) else LETTERS
    if unknown := [kind for kind in kinds if str(kind) not in letters]:
        raise ModelError(f"{name} in config.json has {unknown[0]!r}; these are supported: {', '.join(letters)}")
    pattern = "".join(letters[kind] for kind in kinds)
    if ATTENTION not in pattern:
        raise ModelError(f"{name} in config.json has no layer of attention; such a model is not supported")
    return pattern
