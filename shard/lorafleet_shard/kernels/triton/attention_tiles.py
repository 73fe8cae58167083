"""The attention kernel's tile sizes for each GPU, chosen to neither spill registers nor exceed shared memory."""

from dataclasses import dataclass, replace

import triton

from lorafleet_shard.config.layer import AttentionShape
from lorafleet_shard.platform.device import Device

# The tensor cores of these architectures read operands from shared memory. Other NVIDIA GPUs hold them in registers.
SHARED_MEMORY_OPERANDS = ("sm_90", "sm_100")
ALL_REGISTERS = 255  # the most that a thread can have; left to itself, ptxas may spill a few values to stay at 128


@dataclass(frozen=True)
class Tile:
    """The shape of one program of `attend`. The fields are named as the kernel and Triton's compiler take them."""

    M: int  # query rows: tokens times the query heads that share a KV head
    N: int  # keys in one iteration of the loop
    num_warps: int
    num_stages: int  # the depth of the software pipeline that loads keys and values
    maxnreg: int | None = None  # the most registers for a thread

    @property
    def options(self) -> dict[str, int]:
        """The keyword arguments of a launch."""
        return {name: value for name, value in vars(self).items() if value is not None}


def attention_tiles(shape: AttentionShape, device: Device) -> tuple[Tile, Tile]:
    """The tiles for decode and for prefill. Each holds at least one token's query heads for a KV head."""
    min_rows = triton.next_power_of_2(shape.queries_per_kv)
    decode, prefill = _tiles(device.architecture, shape.head_dim, device.dtype.itemsize)
    return replace(decode, M=max(decode.M, min_rows)), replace(prefill, M=max(prefill.M, min_rows))


def latent_attention_tile(num_heads: int, device: Device) -> Tile:
    """The tile of `attend_latents`, for decode and prefill alike. A token's heads may take several programs."""
    keys = 16 if device.dtype.itemsize == 4 else 32
    if not device.architecture.startswith("sm_"):
        return Tile(M=16, N=keys, num_warps=4, num_stages=1)
    if device.dtype.itemsize == 4 or num_heads <= 16:
        return Tile(M=16, N=keys, num_warps=8, num_stages=1, maxnreg=ALL_REGISTERS)
    # With 32 rows, a token of GLM's 20 heads reads its keys only once.
    keys = 32 if device.architecture in SHARED_MEMORY_OPERANDS else 16
    return Tile(M=32, N=keys, num_warps=8, num_stages=2, maxnreg=ALL_REGISTERS)


def _tiles(architecture: str, head_dim: int, element_bytes: int) -> tuple[Tile, Tile]:
    """The tiles for decode and for prefill. The more bytes a head has, the smaller they are."""
    if not architecture.startswith("sm_"):  # AMD's GPUs have 64 KiB of shared memory, and no `maxnreg`
        decode = Tile(M=16, N=32, num_warps=4, num_stages=1)
        prefill = Tile(M=32, N=32, num_warps=4, num_stages=1)
    elif element_bytes == 4 or head_dim > 256:
        prefill_rows = 32 if head_dim <= 128 else 16
        decode = Tile(M=16, N=32, num_warps=8, num_stages=1, maxnreg=ALL_REGISTERS)
        prefill = Tile(M=prefill_rows, N=32, num_warps=8, num_stages=1, maxnreg=ALL_REGISTERS)
    elif head_dim > 128:
        prefill_warps = 4 if architecture == "sm_90" else 8
        decode = Tile(M=16, N=32, num_warps=4, num_stages=3, maxnreg=ALL_REGISTERS)
        prefill = Tile(M=64, N=32, num_warps=prefill_warps, num_stages=2, maxnreg=ALL_REGISTERS)
    elif architecture in SHARED_MEMORY_OPERANDS:
        # The fastest pair on an H100. Above 128 registers, a multiprocessor holds one prefill program instead of two.
        decode = Tile(M=16, N=64, num_warps=4, num_stages=3)
        prefill = Tile(M=128, N=32, num_warps=8, num_stages=2, maxnreg=128)
    else:
        decode = Tile(M=16, N=64, num_warps=4, num_stages=3, maxnreg=ALL_REGISTERS)
        prefill = Tile(M=64, N=32, num_warps=4, num_stages=2, maxnreg=ALL_REGISTERS)
    return decode, prefill
