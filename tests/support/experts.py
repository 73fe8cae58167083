"""Tiny models with experts, of odd sizes, and adapters on them as PEFT makes them."""

from tests.support.models import ALL, TinyModel

ATTENTION = ALL[:4]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# Transformers' default, a grouped GEMM, takes no odd sizes.
SIZES = {"head_dim": 8, "num_experts_per_tok": 2, "experts_implementation": "eager"}
FAMILIES = {
    "qwen3_moe": SIZES
    | {"num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 7, "num_experts_per_tok": 3}
    | {"moe_intermediate_size": 21},
    "mixtral": SIZES | {"num_local_experts": 3, "sliding_window": 11},
    "gpt_oss": SIZES | {"num_local_experts": 5, "intermediate_size": 48, "sliding_window": 9, "swiglu_limit": 1.5},
}


def make_model(folder, family):
    """With three adapters: on all that can have one, on attention alone, and on one of the experts' two stacks."""
    model = TinyModel(folder, family, **FAMILIES[family])
    if family in ("qwen3_moe", "mixtral"):  # PEFT then finds the experts and the router by itself
        model.add_adapter("experts", 9, "all-linear", strength=0.2)
    else:
        model.add_adapter("experts", 18, ATTENTION, strength=0.2, target_parameters=[*STACKS, "router.weight"])
    model.add_adapter("attention", 5, ATTENTION)
    model.add_adapter("down", 3, [], target_parameters=STACKS[1:])
    return model
