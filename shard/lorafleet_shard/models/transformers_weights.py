"""Has Transformers load a model, and keeps only this shard's part of each tensor as soon as it is read."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules import module as hooks

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.tensors import sharded_tensors
from lorafleet_shard.errors import ModelError
from lorafleet_shard.models.inspection import transformers_config

# The lists in Transformers' report of a load, each with what it says of a tensor.
LOADING_PROBLEMS = {
    "missing_keys": "is missing",
    "mismatched_keys": "has another shape",
    "unexpected_keys": "is not used",
}


def load_shard(model_config: ModelConfig, folder: Path | None, device: torch.device, dtype: torch.dtype) -> Any:
    """The Transformers model, with this shard's parts of the weights on the device.

    With no folder the weights are random, but the same at every start.
    """
    assert model_config.transformers_info
    whole_shapes = model_config.transformers_info.tensors
    sharded = sharded_tensors(model_config)
    config = transformers_config(dict(model_config.transformers_info.config))

    def keep_own_part(name: str, weight: nn.Parameter) -> None:
        data = weight.data
        if name in sharded and data.shape == whole_shapes[name]:  # a tied weight comes twice, and is narrowed once
            dimension, part = sharded[name]
            data = data.narrow(dimension, part.start, len(part))
        # A copy lets go of the rest, and of the file's mapping.
        weight.data = data.to(device, copy=True, memory_format=torch.contiguous_format)
        weight.requires_grad_(False)

    if folder is None:
        torch.manual_seed(0)
        hf_model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        for name, weight in hf_model.named_parameters():
            keep_own_part(name, weight)
        return hf_model.to(device).eval()

    # PyTorch's global hooks see each parameter as Transformers loads it, but know only its module. Its full name comes
    # from noting each module's parent, and its name there, while the model is built.
    parents: dict[nn.Module, tuple[nn.Module, str]] = {}

    def on_module(parent: nn.Module, name: str, module: nn.Module) -> None:
        parents[module] = parent, name

    def on_parameter(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if weight is None or weight.is_meta:
            return
        while module in parents:
            module, module_name = parents[module]
            name = f"{module_name}.{name}"
        keep_own_part(name, weight)

    if model_config.shard > 0:
        transformers.logging.disable_progress_bar()
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or its threads would read far ahead, into host memory
    with (
        hooks.register_module_module_registration_hook(on_module),
        hooks.register_module_parameter_registration_hook(on_parameter),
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
    for key, problem in LOADING_PROBLEMS.items():
        if names := report[key]:
            raise ModelError(f"in {folder}, {min(map(str, names))} {problem}")
    return hf_model.to(device).eval()
