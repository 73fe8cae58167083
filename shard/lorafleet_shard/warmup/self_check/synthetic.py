"""Random adapters for the self-check, and their way into the pool."""

import math

import torch

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.lora.packed import pack
from lorafleet_shard.lora.weights import LoRALayerWeights, LoRAWeights

SLOT = 1
RANK = 20  # more than a tile's
LOW_RANK = 8  # of every other projection, since the kernels have a path of their own for a single tile
GAIN = 0.3  # standard deviations, as is the next
SHIFT = 0.05


def install(adapter: LoRAWeights, workspace: Workspace) -> bool:
    """Puts it in SLOT, on the pool's last pages in reverse order. Returns False if the pool is too small."""
    pool = workspace.pool
    header, tiles = pack(adapter, workspace.model_config, pool.layout, workspace.device.dtype)
    if not workspace.capacity.slots or len(tiles) > workspace.capacity.pages:
        return False
    pages = list(reversed(range(len(pool.pages) - len(tiles), len(pool.pages))))
    pool.pages[pages] = tiles.to(pool.pages.device)
    pool.set_slot(SLOT, header, pages)
    return True


def install_lora(workspace: Workspace, generator: torch.Generator, with_affines: bool) -> LoRAWeights | None:
    """Installs LoRA on a few layers, or on as many of their projections as fit. Returns None if there is no pool.

    The layers are the first with each set of shapes, since each has kernels of its own, and the last of all.
    """
    model_config = workspace.model_config
    shapes = model_config.projection_shapes
    layers = {shapes.index(distinct) for distinct in set(shapes)} | {len(shapes) - 1}
    loras = []
    for layer in sorted(layers):
        for part, (inputs, outputs) in enumerate(shapes[layer]):
            module = model_config.module_id(layer, part)
            rank = LOW_RANK if module % 2 else RANK
            a = torch.randn(rank, inputs, generator=generator) / math.sqrt(inputs)
            b = torch.randn(outputs, rank, generator=generator) / math.sqrt(rank)
            loras.append((module, LoRALayerWeights(a, b, scaling=0.5)))
    affines = _first_layer_affines(model_config, generator) if with_affines else {}
    for count in range(len(loras), -1, -1):
        if install(adapter := LoRAWeights(model_config.vocab_size, dict(loras[:count]), affines), workspace):
            return adapter
    return None


def _first_layer_affines(model_config: ModelConfig, generator: torch.Generator) -> dict[int, torch.Tensor]:
    """A gain and a shift, as (2, outputs), after each linear layer and norm."""
    widths = {parts.start: model_config.output_size(0, parts) for parts in model_config.fused_linears}
    widths |= {model_config.norm_affine_id(0, kind): model_config.hidden_size for kind in model_config.layer_norms}
    spread = torch.tensor([[GAIN], [SHIFT]])
    return {affine_id: spread * torch.randn(2, width, generator=generator) for affine_id, width in widths.items()}
