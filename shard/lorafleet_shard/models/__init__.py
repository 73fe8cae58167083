"""The models: one fused decoder for the families in `config.families`, and Transformers' own classes for the rest."""

from dataclasses import replace
from pathlib import Path

from lorafleet_shard.config.expert_families import needs_transformers_class
from lorafleet_shard.config.families import FAMILIES
from lorafleet_shard.config.files import read_config
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.errors import ModelError

SIGNS_OF_AN_ENCODER = {"use_bidirectional_attention": True, "is_causal": False}  # fields of config.json


def load_model_config(folder: Path, quantize: str = "") -> ModelConfig:
    """Reads the folder's config.json. It loads torch only for a family that the fused decoder does not know."""
    config = read_config(folder)
    model_type = config["model_type"]
    text_config = config.get("text_config") or config
    for name, value in SIGNS_OF_AN_ENCODER.items():
        if text_config.get(name) is value:
            raise ModelError(f"{name} in config.json makes it an encoder, which cannot generate")
    if text_config.get("per_layer_config") and not model_type.startswith("gemma4"):
        raise ModelError("per_layer_config in config.json gives layers settings of their own, which is not supported")
    quantization_config = config.get("quantization_config") or text_config.get("quantization_config") or {}
    is_quantized = bool(quantization_config or quantize)
    # Only the fused decoder runs a quantised model, so its refusal is then the one that names the cause.
    if model_type in FAMILIES and (is_quantized or not needs_transformers_class(config)):
        return replace(FAMILIES[model_type](config), quantization_config=quantization_config, quantize=quantize)
    if is_quantized:
        raise ModelError(f"model_type {model_type!r} cannot be served quantised; these can: {', '.join(FAMILIES)}")
    from lorafleet_shard.models.inspection import inspect_model  # loads torch and Transformers

    return inspect_model(config)
