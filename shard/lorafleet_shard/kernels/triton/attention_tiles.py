"""The shapes of attention's programs, chosen so that they neither spill registers nor exceed shared memory."""

from dataclasses import dataclass, replace

import triton

from lorafleet_shard.config.layer import AttentionShape
from lorafleet_shard.platform.device import Device

# Their matrix units read operands from shared memory. Other NVIDIA GPUs must hold those in registers.
SHARED_OPERANDS = ("sm_90", "sm_100")
ALL_REGISTERS = 255  # left to itself, ptxas may spill a few values to stay at 128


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


def attention_tiles(shape: AttentionShape, device: Device) -> tuple[Tile, Tile]:
    """For decode and for prefill. Each holds at least one token's query heads for a KV head."""
    group = triton.next_power_of_2(shape.queries_per_kv)
    decode, prefill = _tiles(device.architecture, shape.head_dim, device.dtype.itemsize)
    return replace(decode, M=max(decode.M, group)), replace(prefill, M=max(prefill.M, group))


def _tiles(architecture: str, head_dim: int, item_bytes: int) -> tuple[Tile, Tile]:
    if not architecture.startswith("sm_"):  # AMD's have 64 KiB of shared memory, and no `maxnreg`
        return Tile(16, 32, 4, 1), Tile(32, 32, 4, 1)
    if item_bytes == 4 or head_dim > 256:
        prefill_rows = 32 if head_dim <= 128 else 16
        return Tile(16, 32, 8, 1, ALL_REGISTERS), Tile(prefill_rows, 32, 8, 1, ALL_REGISTERS)
    if head_dim > 128:
        prefill_warps = 4 if architecture == "sm_90" else 8
        return Tile(16, 32, 4, 3, ALL_REGISTERS), Tile(64, 32, prefill_warps, 2, ALL_REGISTERS)
    if architecture in SHARED_OPERANDS:
        # The fastest pair on an H100. Above 128 registers, a multiprocessor holds one prefill program instead of two.
        return Tile(16, 64, 4, 3), Tile(128, 32, 8, 2, maxnreg=128)
    return Tile(16, 64, 4, 3, ALL_REGISTERS), Tile(64, 32, 4, 2, ALL_REGISTERS)
