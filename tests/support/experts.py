"""Tiny models with experts, of odd sizes, and adapters on them as PEFT makes them."""

from tests.support.models import ALL, TinyModel

ATTENTION = ALL[:4]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# Transformers' default, a grouped GEMM, takes no odd sizes.
SIZES = {"head_dim": 8, "num_experts_per_tok": 2, "experts_implementation": "eager"}
THREE_AXES = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 16}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
    "num_experts": 5,
    "rope_parameters": THREE_AXES,
}
FAMILIES = {
    "qwen3_moe": SIZES
    | {"num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 7, "num_experts_per_tok": 3}
    | {"moe_intermediate_size": 21},
    "mixtral": SIZES | {"num_local_experts": 3, "sliding_window": 11},
    "gpt_oss": SIZES | {"num_local_experts": 5, "intermediate_size": 48, "sliding_window": 9, "swiglu_limit": 1.5},
    "gemma4_text": SIZES
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20}
    | {"hidden_size_per_layer_input": 0, "global_head_dim": 16, "sliding_window": 11, "pad_token_id": 3},
    "qwen3_5_moe": {
        "text_config": SIZES | DELTA_NET | {"moe_intermediate_size": 20, "shared_expert_intermediate_size": 36},
        "vision_config": QWEN_TOWER,
        "experts_implementation": "eager",
    },
    "qwen3_vl_moe": {
        "text_config": SIZES | {"num_experts": 4, "moe_intermediate_size": 20, "rope_parameters": THREE_AXES},
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        "experts_implementation": "eager",
    },
}


def make_model(folder, family):
    """With three adapters: LoRA on everything, DoRA on attention with trained norms, and LoRA on one stack."""
    model = TinyModel(folder, family, **FAMILIES[family])
    if family in ("qwen3_moe", "mixtral"):  # PEFT then finds the experts and the router by itself
        model.add_adapter("experts", 9, "all-linear", strength=0.2)
    else:
        routers = ["router.weight", "gate.weight"]
        model.add_adapter("experts", 18, "all-linear", strength=0.2, target_parameters=STACKS + routers)
    norms = [name for name, _ in model.base.named_modules() if "layernorm" in name and "visual" not in name]
    model.add_adapter("attention", 5, ATTENTION, use_dora=True, modules_to_save=norms)
    model.add_adapter("down", 3, [], target_parameters=STACKS[1:])
    return model
