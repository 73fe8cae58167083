"""Makes random adapters for the self-check, and puts them straight into the LoRA pool, with no file or loader."""

import math

import torch

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import NormKind
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.lora.packed import pack
from lorafleet_shard.lora.weights import LoRALayerWeights, LoRAWeights

SLOT = 1  # the LoRA slot that each of them takes
RANK = 20  # more than one rank block, which has 16
SMALL_RANK = 8  # for every other projection, since the kernels have a path of their own for a single rank block
# The standard deviations of an affine's elements.
GAIN_STD = 0.3
SHIFT_STD = 0.05


def install(adapter: LoRAWeights, workspace: Workspace) -> bool:
    """Puts the adapter in SLOT. Returns False if the pool is too small for it.

    It takes the pool's last pages in reverse order, so that a kernel that ignores the page table is found out.
    """
    pool = workspace.pool
    header, packed_pages = pack(adapter, workspace.model_config, pool.layout, workspace.device.dtype)
    if not workspace.capacity.slots or len(packed_pages) > workspace.capacity.pages:
        return False
    page_ids = list(reversed(range(len(pool.pages) - len(packed_pages), len(pool.pages))))
    pool.pages[page_ids] = packed_pages.to(pool.pages.device)
    pool.set_slot(SLOT, header, page_ids)
    return True


def install_lora(workspace: Workspace, generator: torch.Generator, with_affines: bool) -> LoRAWeights | None:
    """Installs LoRA on a few layers, or on as many of their projections as fit. Returns None if there is no pool.

    The layers are the first with each set of shapes, since kernels are compiled for each, and the last layer,
    which a large step finishes only for the tokens that it samples.
    """
    model_config = workspace.model_config
    shapes = model_config.projection_shapes
    layers = {shapes.index(distinct) for distinct in set(shapes)} | {len(shapes) - 1}
    loras = []
    for layer in sorted(layers):
        for projection in model_config.parts_in(layer):
            inputs, outputs = shapes[layer][projection]
            module = model_config.module_id(layer, projection)
            loras.append((module, _random_lora(module, inputs, outputs, generator)))
    for module, own in model_config.expert_modules.items():
        if own.layer == min(model_config.expert_layers):  # one layer's are enough, and they are large
            loras.append((module, _random_lora(module, len(own.inputs), len(own.outputs), generator, own.num_experts)))
    affines = _first_layer_affines(model_config, generator) if with_affines else {}
    for count in range(len(loras), -1, -1):
        adapter = LoRAWeights(model_config.vocab_size, loras=dict(loras[:count]), affines=affines)
        if install(adapter, workspace):
            return adapter
    return None


def _random_lora(module: int, inputs: int, outputs: int, generator: torch.Generator, *experts: int) -> LoRALayerWeights:
    rank = RANK if module % 2 == 0 else SMALL_RANK
    lora_a = torch.randn(*experts, rank, inputs, generator=generator) / math.sqrt(inputs)
    lora_b = torch.randn(*experts, outputs, rank, generator=generator) / math.sqrt(rank)
    return LoRALayerWeights(lora_a, lora_b, scaling=0.5)


def _first_layer_affines(model_config: ModelConfig, generator: torch.Generator) -> dict[int, torch.Tensor]:
    """By affine id, a gain and a shift as (2, outputs) for each linear layer and norm of the first layer."""
    widths = {parts.start: model_config.output_size(0, parts) for parts in model_config.fused_linears}
    widths |= {model_config.norm_affine_id(0, kind): model_config.hidden_size for kind in model_config.layer_norms}
    if shape := model_config.recurrent_shapes.get(0):
        widths[model_config.norm_affine_id(0, NormKind.QK)] = shape.value_size
    widths = {affine_id: width for affine_id, width in widths.items() if width}  # it may lack some linear layers
    stds = torch.tensor([[GAIN_STD], [SHIFT_STD]])
    return {affine_id: stds * torch.randn(2, width, generator=generator) for affine_id, width in widths.items()}
