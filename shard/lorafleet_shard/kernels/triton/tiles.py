"""The shapes of attention's programs, chosen for the GPU's architecture."""

from dataclasses import dataclass

import torch
import triton

from lorafleet_shard.device import Device
from lorafleet_shard.models.description import Description


@dataclass(frozen=True)
class Tile:
    """An attention program's shape: M query rows by N keys."""

    M: int
    N: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = None

    @property
    def options(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if value}


def attention_tiles(model: Description, device: Device) -> tuple[Tile, Tile]:
    """For decode and for prefill."""
    least = triton.next_power_of_2(model.heads // model.kv_heads)
    # The first pair is the fastest on an H100. Wider heads or float32 would not fit shared memory with it.
    if model.head_size <= 128 and device.dtype.itemsize == 2 and not torch.version.hip:
        # Above 128 registers, a multiprocessor holds one prefill program instead of two.
        return Tile(max(16, least), 64, 4, 3), Tile(max(128, least), 32, 8, 2, maxnreg=128)
    return Tile(max(16, least), 32, 4, 1), Tile(max(32, least), 32, 4, 1)
