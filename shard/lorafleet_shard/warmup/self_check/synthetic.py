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
    """LoRA on the first and the last layer, or on as many of their projections as fit. None if there is no pool."""
    model_config = workspace.model_config
    loras = []
    for layer in sorted({0, model_config.layers - 1}):
        for module, (inputs, outputs) in enumerate(model_config.shapes, layer * len(model_config.shapes)):
            rank = LOW_RANK if module % 2 else RANK
            a = torch.randn(rank, inputs, generator=generator) / math.sqrt(inputs)
            b = torch.randn(outputs, rank, generator=generator) / math.sqrt(rank)
            loras.append((module, LoRALayerWeights(a, b, scaling=0.5)))
    affines = _first_layer_affines(model_config, generator) if with_affines else {}
    for count in range(len(loras), -1, -1):
        if install(adapter := LoRAWeights(model_config.vocab, dict(loras[:count]), affines), workspace):
            return adapter
    return None


def _first_layer_affines(model_config: ModelConfig, generator: torch.Generator) -> dict[int, torch.Tensor]:
    """A gain and a shift, as (2, outputs), after each linear layer and norm."""
    widths = {parts.start: sum(model_config.shapes[part][1] for part in parts) for parts in model_config.fused}
    widths |= {model_config.norm_affine_id(0, which): model_config.hidden for which in model_config.layer_norms}
    spread = torch.tensor([[GAIN], [SHIFT]])
    return {affine_id: spread * torch.randn(2, width, generator=generator) for affine_id, width in widths.items()}
