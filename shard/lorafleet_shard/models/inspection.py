"""Describes a model that the fused decoder does not know, from a look at its Transformers class without weights."""

import copy
import inspect
import sys
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from lorafleet_shard.config.layer import LayerConfig
from lorafleet_shard.config.model import ModelConfig, ModelInfo
from lorafleet_shard.config.modules import EMBEDDING, HEAD
from lorafleet_shard.errors import ModelError

SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention"}
LORA_SIZE_MULTIPLE = 8  # adapters may change a linear layer only if its sizes are multiples of this


def inspect_model(fields: dict[str, Any]) -> ModelConfig:
    """Builds the class for the fields of config.json on the meta device, which takes no memory, and describes it."""
    family = fields["model_type"]
    if family not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"model_type {family!r} is unknown to Transformers {transformers.__version__}, "
            "and a model's own code is never run"
        )
    try:
        with torch.device("meta"):
            hf_model = transformers.AutoModelForCausalLM.from_config(transformers_config(fields))
            return _describe(hf_model, fields)
    except Exception as error:  # hundreds of classes, each with its own way to fail
        raise refusal(family, error) from None


def transformers_config(fields: dict[str, Any]) -> Any:
    """Transformers' own config object for the fields of config.json."""
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields))
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError("it is not a causal language model")
    return config


def refusal(family: str, cause: Exception | str) -> ModelError:
    """The error that says why a Transformers class cannot be served."""
    reason = str(cause) if isinstance(cause, ModelError | str) else f"its class failed with {cause!r}"[:400]
    return ModelError(f"model_type {family!r} cannot be served: {reason}")


def _describe(hf_model: Any, fields: dict[str, Any]) -> ModelConfig:
    config = hf_model.config
    names = {module: name for name, module in hf_model.named_modules()}
    if reason := _unsupported_reason(hf_model):
        raise ModelError(reason)
    embedding = hf_model.get_input_embeddings()
    head = hf_model.get_output_embeddings()
    num_layers = config.num_hidden_layers
    layers = next((m for m in names if isinstance(m, nn.ModuleList) and len(m) == num_layers), None)
    if layers is None or type(head) is not nn.Linear or head.weight.shape != embedding.weight.shape:
        raise ModelError("it is not one list of layers between an embedding and a head of the same shape")
    linears = _adaptable_linears(layers)
    vocab_size, hidden_size = embedding.weight.shape
    heads = config.num_attention_heads
    experts = {name: module for module, name in names.items() if name.endswith(".experts") and _is_fused_moe(module)}
    # The MLP's width only sizes the scratch memory. For a mixture of experts, it includes an estimate of the
    # activations that one token has in all its experts at once.
    expert_width = max((sum(p.shape[1:]) for m in experts.values() for p in m.parameters()), default=0)
    widest_linear = max(max(shape) for shape in linears.values())
    intermediate_size = widest_linear + expert_width * getattr(config, "num_experts_per_tok", 8) // 2
    # A class chooses LongRoPE's factors for a whole step at once, so it can serve only sequences with the short ones.
    rope = getattr(config, "rope_parameters", None) or {}
    max_model_len = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None
    # The class applies RoPE and the norms itself.
    layer = LayerConfig(
        num_attention_heads=heads,
        num_key_value_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=getattr(config, "head_dim", None) or hidden_size // heads,
        intermediate_size=intermediate_size,
    )
    return ModelConfig(
        model_type=config.model_type,
        layers=tuple(replace(layer, sliding_window=window) for window in _sliding_windows(hf_model)),
        hidden_size=hidden_size,
        vocab_size=vocab_size,
        max_model_len=max_model_len or config.max_position_embeddings,
        rms_norm_eps=0,
        tie_word_embeddings=head.weight is embedding.weight,
        checkpoint_dtype=str(config.dtype).removeprefix("torch."),
        embedding_scale=getattr(embedding, "scalar_embed_scale", 1),
        logit_scale=(getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1),
        final_logit_softcapping=getattr(config, "final_logit_softcapping", None) or 0,
        transformers_info=ModelInfo(
            name=type(hf_model).__name__,
            paths={EMBEDDING: names[embedding], HEAD: names[head], "layers": names[layers]},
            linears=linears,
            transposed=any(isinstance(module, Conv1D) for module in names),
            experts={name: len(next(module.parameters())) for name, module in experts.items()},
            config=fields,
            tensors={name: tuple(weight.shape) for name, weight in hf_model.named_parameters()},
        ),
    )


def _sliding_windows(hf_model: Any) -> list[int]:
    """How many of the latest positions each layer must keep, or 0 for all. A layer names its own window as it runs."""
    config = hf_model.config
    # A config may have a window that its class ignores.
    class_slides = hasattr(sys.modules[type(hf_model).__module__], "create_sliding_window_causal_mask")
    window = (getattr(config, "sliding_window", None) or 0) if class_slides else 0
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if layer_type == "sliding_attention" else 0 for layer_type in layer_types]


def _unsupported_reason(hf_model: Any) -> str | None:
    """Why the class cannot be served, if the reason is one that warm-up could miss or would find only late."""
    config = hf_model.config
    if not hf_model.is_backend_compatible():
        return "its class does not let an engine replace its attention"
    if kinds := set(getattr(config, "layer_types", None) or ()) - SUPPORTED_LAYER_TYPES:
        return f"it has layers of the kind {min(kinds)}, and only full and sliding attention are supported"
    if any(isinstance(module, nn.Conv1d) for module in hf_model.modules()):
        return "it keeps a state besides keys and values"
    for name in ("attention_chunk_size", "kv_lora_rank", "index_topk", "num_kv_shared_layers", "add_cross_attention"):
        if getattr(config, name, None):
            return f"{name} in its config asks for a kind of attention that is not supported"
    if config.get_text_config() is not config:
        return "its text model is wrapped in one for other media"
    if not all(getattr(module, "is_causal", True) for module in hf_model.modules()):
        return "it is an encoder, whose tokens see later ones, and not a causal language model"
    return None


def _is_fused_moe(experts: nn.Module) -> bool:
    """Whether `ParallelExperts` can wrap the module.

    Its tensors must stack the experts along their first dimension, and its `forward` must take the tokens, their chosen
    experts and the routing weights.
    """
    counts = {len(weight) for weight in experts.parameters(recurse=False)}
    return len(counts) == 1 and len(inspect.signature(experts.forward).parameters) == 3


def _adaptable_linears(layers: nn.ModuleList) -> dict[str, tuple[int, int]]:
    """The linear layers that adapters may target, with their (inputs, outputs), by name within a layer.

    They must see every token, which an expert does not, and have one shape in all the layers that have them.
    """
    shapes: dict[str, set[tuple[int, int]]] = {}
    for layer in layers:
        for name, module in layer.named_modules():
            if type(module) in (nn.Linear, Conv1D) and "experts" not in name.split("."):
                outputs, inputs = module.weight.shape if type(module) is nn.Linear else module.weight.shape[::-1]
                shapes.setdefault(name, set()).add((inputs, outputs))
    same = {name: found.pop() for name, found in shapes.items() if len(found) == 1}
    return {name: shape for name, shape in same.items() if not any(size % LORA_SIZE_MULTIPLE for size in shape)}
