"""Random adapters for the self-check, and their way into the pool."""

import math

import torch

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.kernels.workspace import Memory
from lorafleet_shard.lora.packed import pack
from lorafleet_shard.lora.weights import LoRAWeights, Update

SLOT = 1
RANK = 20  # more than a tile's
LOW_RANK = 8  # of every other projection, since the kernels have a path of their own for a single tile
GAIN = 0.3  # standard deviations, as is the next
SHIFT = 0.05


def install(adapter: LoRAWeights, memory: Memory) -> bool:
    """Puts it in SLOT, on the pool's last pages in reverse order. Returns False if the pool is too small."""
    pool = memory.pool
    contents, tiles = pack(adapter, memory.model, pool.layout, memory.device.dtype)
    if not memory.capacity.slots or len(tiles) > memory.capacity.pages:
        return False
    pages = list(reversed(range(len(pool.pages) - len(tiles), len(pool.pages))))
    pool.pages[pages] = tiles.to(pool.pages.device)
    pool.describe(SLOT, contents, pages)
    return True


def install_lora(memory: Memory, generator: torch.Generator, with_sites: bool) -> LoRAWeights | None:
    """LoRA on the first and the last layer, or on as many of their projections as fit. None if there is no pool."""
    model = memory.model
    updates = []
    for layer in sorted({0, model.layers - 1}):
        for module, (inputs, outputs) in enumerate(model.shapes, layer * len(model.shapes)):
            rank = LOW_RANK if module % 2 else RANK
            a = torch.randn(rank, inputs, generator=generator) / math.sqrt(inputs)
            b = torch.randn(outputs, rank, generator=generator) / math.sqrt(rank)
            updates.append((module, Update(a, b, scale=0.5)))
    sites = _first_layer_sites(model, generator) if with_sites else {}
    for count in range(len(updates), -1, -1):
        if install(adapter := LoRAWeights(model.vocab, dict(updates[:count]), sites), memory):
            return adapter
    return None


def _first_layer_sites(model: ModelConfig, generator: torch.Generator) -> dict[int, torch.Tensor]:
    """A gain and a shift, as (2, outputs), after each linear layer and norm."""
    widths = {parts.start: sum(model.shapes[part][1] for part in parts) for parts in model.fused}
    widths |= {model.norm_site(0, which): model.hidden for which in model.layer_norms}
    spread = torch.tensor([[GAIN], [SHIFT]])
    return {site: spread * torch.randn(2, width, generator=generator) for site, width in widths.items()}
