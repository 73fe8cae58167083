"""PEFT adapters with random weights, from a model's config.json alone."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm import tqdm

from lorafleet.launch import hub
from lorafleet_proto import MAX_RANK
from lorafleet_router.errors import StartError
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.tensors import tensor_shapes
from lorafleet_shard.loader.sources import CONFIG, WEIGHTS

STRENGTH = 0.1  # the standard deviation of what a LoRA adds, for inputs with one of 1: enough to change the answers
FORBIDDEN = "mixer.out_proj"  # PEFT refuses LoRA on this module of a Mamba layer
LAYOUT_VERSION = "0.19.1"  # the first PEFT to lay out LoRA on experts as it is written here


class Module(NamedTuple):
    """The sizes of what one pair of A and B adapts."""

    inputs: int
    outputs: int
    experts: int = 1


def write_adapters(
    model: str, folder: Path, count: int, rank: int = 16, weight_files: int | None = None, experts: bool = False
) -> list[str]:
    """Writes `count` adapters into subfolders of `folder`, and returns their names. Nothing is overwritten.

    With `weight_files`, only so many have weights of their own, to save disk space. The others link to those files,
    and each has its own alpha, so that the server still sees a different adapter. Routed experts get LoRA only with
    `experts`, which makes an adapter many times as large. Routers never do.
    """
    if rank > MAX_RANK:
        raise StartError(f"--rank is {rank}; ranks from 1 to {MAX_RANK} are supported")
    model_config = hub.read_model_config(model)
    if experts and not model_config.expert_layers:
        raise StartError(f"--experts: {model} has no routed experts that an adapter may change; leave the flag out")
    modules = _linears(model_config) | (_stacks(model_config) if experts else {})
    num_files = min(weight_files or count, count)
    digits = max(4, len(str(count - 1)))
    names = [f"random-{number:0{digits}}" for number in range(count)]
    if taken := next((name for name in names if (folder / name).exists()), None):
        raise StartError(f"{folder / taken} exists already; name another folder")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": model, "r": rank}
    config["target_modules"] = sorted({path.rpartition(".")[2] for path in _linears(model_config)})
    if experts:
        stacks = next(iter(model_config.expert_layers.values())).stacks
        config |= {"target_parameters": [f"experts.{stack}" for stack in stacks], "peft_version": LAYOUT_VERSION}

    def write(first: int) -> None:
        """Writes the adapter with this number, and all those that share its weights."""
        weights = folder / names[first] / WEIGHTS[0]
        for number in range(first, count, num_files):
            adapter_folder = folder / names[number]
            adapter_folder.mkdir(parents=True)
            if number == first:
                save_file(_random_weights(modules, rank, seed=first), weights)
            else:
                (adapter_folder / WEIGHTS[0]).symlink_to(Path("..", names[first], WEIGHTS[0]))
            alpha = rank if number == first else rank * (1 + number / count)
            (adapter_folder / CONFIG).write_text(json.dumps(config | {"lora_alpha": alpha}))
            progress.update()
        shutil.copymode(weights.with_name(CONFIG), weights)  # safetensors writes a file that only its owner can read

    try:
        with tqdm(total=count, desc="Writing", unit="adapter", disable=None) as progress, ThreadPoolExecutor(8) as pool:
            list(pool.map(write, range(num_files)))
    except (OSError, SafetensorError) as error:
        raise StartError(f"cannot write to {folder}: {error}") from None
    return names


def _random_weights(modules: dict[str, Module], rank: int, seed: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for path, (inputs, outputs, copies) in modules.items():
        lora_a = torch.empty(copies * rank, inputs).normal_(std=inputs**-0.5, generator=generator)
        lora_b = torch.empty(outputs, copies * rank).normal_(std=STRENGTH * rank**-0.5, generator=generator)
        tensors[f"base_model.model.{path}.lora_A.weight"] = lora_a.bfloat16()
        tensors[f"base_model.model.{path}.lora_B.weight"] = lora_b.bfloat16()
    return tensors


def _linears(model_config: ModelConfig) -> dict[str, Module]:
    """The ordinary target modules, by their paths."""
    routers = {f"model.layers.{layer}.{own.router.module}" for layer, own in model_config.expert_layers.items()}
    stored = tensor_shapes(model_config)
    linears = {}
    for layer in range(model_config.num_hidden_layers):
        for part in model_config.parts_in(layer):
            path, rows, columns = model_config.weight_slice(layer, part)
            if f"{path}.weight" in stored and path not in routers and not path.endswith(FORBIDDEN):
                linears[path] = Module(columns.stop, rows.stop)  # in a stacked matrix, the last part gives the size
    return linears


def _stacks(model_config: ModelConfig) -> dict[str, Module]:
    """The two stacks of each layer's routed experts, by the paths that PEFT gives them."""
    stacks = {}
    for layer, experts in model_config.expert_layers.items():
        for stack, suffix in zip(experts.stacks, (".base_layer", ""), strict=True):
            outputs, inputs = experts.matrix_shape(stack, model_config.hidden_size)
            stacks[f"model.layers.{layer}.{experts.module}{suffix}"] = Module(inputs, outputs, experts.num_experts)
    return stacks
