"""The names and numbers of a decoder's modules, as checkpoints, adapters and kernels know them."""

import re
from enum import IntEnum

# The projections of a layer: PEFT's usual target modules. Code calls an index into this tuple a `part`.
PROJECTIONS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
)
# Projections that read the same input run as one matmul. Each such linear layer is a range of parts.
QKV = range(0, 3)
O_PROJ = range(3, 4)
GATE_UP = range(4, 6)
DOWN = range(6, 7)
FUSED_LINEARS = (QKV, O_PROJ, GATE_UP, DOWN)
K_PROJ = 1
V_PROJ = 2
# Some checkpoints and trainers store several projections as one matrix, under these names.
STACKED_MODULES = {"self_attn.qkv_proj": QKV, "mlp.gate_up_proj": GATE_UP}
# Tinker trains these projections of a recurrent block's one module apart, under these names.
TINKER_MODULES = {
    **{f"linear_attn.in_proj_{name}": f"linear_attn.in_proj_{name}" for name in "qkv"},
    "mixer.in_proj_z": "mixer.gate_proj",
    "mixer.in_proj_x": "mixer.x_proj",
}

EMBEDDING = "embed_tokens"
HEAD = "lm_head"
FINAL_NORM = "norm"
QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
SINKS = "self_attn.sinks"
# The parts of multimodal models that text never passes through.
TOWER_PREFIXES = (
    *("vision_tower.", "visual.", "multi_modal_projector.", "embed_vision.", "vision_embedder."),
    *("audio_tower.", "embed_audio."),
)
MTP_PREFIX = "mtp."  # the layers for multi-token prediction, which only speculative decoding uses
WRAPPERS = re.compile(
    r"(?:(?:base_model|language_model|model|module|_orig_mod|transformer|gpt_neox|decoder|backbone)\.)*"
)


class NormKind(IntEnum):
    """The norms of a layer. Packed adapter files hold ids that are made from these numbers."""

    BEFORE_ATTENTION = 0  # or before a layer's only block, whatever that is
    BEFORE_MLP = 1
    QK = 2  # of the queries and the keys together; in a recurrent layer, its gated norm
    AFTER_ATTENTION = 3  # this and the next exist only with `ModelConfig.sandwich_norms`
    AFTER_MLP = 4
    AFTER_PER_LAYER_INPUT = 5
    QUERY_LATENT = 6  # this and the next are within latent attention
    KV_LATENT = 7
    ROUTER = 8  # this and the next three exist only where experts run beside the MLP. No adapter changes this one
    BEFORE_EXPERTS = 9
    AFTER_EXPERTS = 10
    AFTER_MLP_ALONE = 11


def strip_wrappers(name: str) -> str:
    """A tensor's name without the prefixes in which checkpoints and trainers wrap the model."""
    return WRAPPERS.sub("", name, count=1)
