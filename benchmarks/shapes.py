"""The shapes of other families that the benchmarks run with random weights: each as its config.json, in three sizes."""

from typing import NamedTuple


class Shape(NamedTuple):
    """One family, for `benchmarks.families` on a CPU, and for `benchmarks.gpu_families` and its rehearsal."""

    cpu: dict  # about 150 million weights, with SmolLM2's vocabulary
    gpu: dict  # a published model's sizes
    tiny: dict


CPU_TEXT = {"vocab_size": 49152, "tie_word_embeddings": True, "max_position_embeddings": 8192, "eos_token_id": 2}
TINY_TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 64,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
SMALL_EXPERTS = {
    "hidden_size": 512,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 192,
}
TINY_EXPERTS = {"num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
SMALL_DELTANET = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
}
TINY_DELTANET = {
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}

SHAPES = {
    "qwen3_5": Shape(
        cpu=QWEN3_5_9B | CPU_TEXT | SMALL_DELTANET,
        gpu=QWEN3_5_9B,
        tiny=QWEN3_5_9B | TINY_TEXT | TINY_DELTANET,
    ),
    "qwen3_moe": Shape(
        cpu=QWEN3_30B_A3B | CPU_TEXT | SMALL_EXPERTS,
        gpu=QWEN3_30B_A3B,
        tiny=QWEN3_30B_A3B | TINY_TEXT | TINY_EXPERTS,
    ),
}
