"""Reads the fields of config.json that describe DeepSeek-V3's router, which later families have taken over."""

from lorafleet_shard.config.experts import RouterConfig
from lorafleet_shard.config.llama_like import Config, positive_number, positive_size
from lorafleet_shard.errors import ModelError

# Some configs name the method. Transformers ignores these fields, but other values would mean another router.
METHOD = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def sigmoid_router(config: Config, num_experts: int, module: str) -> RouterConfig:
    """`module` is the router's name within a layer."""
    for name, value in METHOD.items():
        if config.get(name) not in (None, value):
            raise ModelError(f"{name} {config[name]!r} in config.json is not supported; only {value!r} is")
    num_groups = positive_size(config, "n_group", 1)
    top_groups = positive_size(config, "topk_group", 1)
    top_k = positive_size(config, "num_experts_per_tok")
    group_size, left_over = divmod(num_experts, num_groups)
    if left_over or group_size < 2:
        raise ModelError(
            f"n_group in config.json is {num_groups}; the {num_experts} experts must form equal groups of 2 or more"
        )
    if top_groups > num_groups or top_k > top_groups * group_size:
        raise ModelError(
            f"config.json has num_experts_per_tok {top_k} and topk_group {top_groups}, "
            f"but only {num_groups} groups of {group_size} experts"
        )
    return RouterConfig(
        top_k=top_k,
        normalize=bool(config.get("norm_topk_prob", True)),
        sigmoid=True,
        scale=positive_number(config, "routed_scaling_factor", 1),
        num_groups=num_groups,
        top_groups=top_groups,
        module=module,
        choice_bias=f"{module}.e_score_correction_bias",
    )
