"""Has Transformers load a model, and cuts each tensor down to this shard's part as it arrives."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules import module as hooks

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.errors import ModelError
from lorafleet_shard.models.inspection import transformers_config


def load_shard(model_config: ModelConfig, folder: Path | None, device: torch.device, dtype: torch.dtype) -> Any:
    """With no folder the weights are random, but the same at every start."""
    assert model_config.transformers_info
    whole = model_config.transformers_info.tensors
    parts = model_config.sharded_tensors()
    config = transformers_config(dict(model_config.transformers_info.config))

    def cut(name: str, weight: nn.Parameter) -> None:
        data = weight.data
        if name in parts and data.shape == whole[name]:  # a tied one comes by again
            dimension, part = parts[name]
            data = data.narrow(dimension, part.start, len(part))
        # A copy lets go of the rest, and of the file's mapping.
        weight.data = data.to(device, copy=True, memory_format=torch.contiguous_format)
        weight.requires_grad_(False)

    if folder is None:
        torch.manual_seed(0)
        hf_model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        for name, weight in hf_model.named_parameters():
            cut(name, weight)
        return hf_model.to(device).eval()

    owners: dict[nn.Module, tuple[nn.Module, str]] = {}

    def path(module: nn.Module, name: str) -> str:
        return path(owners[module][0], f"{owners[module][1]}.{name}") if module in owners else name

    def arrive(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if weight is not None and not weight.is_meta:
            cut(path(module, name), weight)

    if model_config.shard:
        transformers.logging.disable_progress_bar()
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or its threads would read far ahead, into host memory
    with (
        hooks.register_module_module_registration_hook(lambda owner, name, part: owners.update({part: (owner, name)})),
        hooks.register_module_parameter_registration_hook(arrive),
    ):
        hf_model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            generation_config=transformers.GenerationConfig(),
            dtype=dtype,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
        )
    for kind, problem in ("missing", "is missing"), ("mismatched", "has another shape"), ("unexpected", "is not used"):
        if names := report[f"{kind}_keys"]:
            raise ModelError(f"in {folder}, {min(map(str, names))} {problem}")
    return hf_model.to(device).eval()
