"""Products with packed weights on a CPU: a few rows at a time are dequantised, and multiplied while in the cache.

PyTorch's own 4-bit and 8-bit products are fast only with inputs and scales rounded to bfloat16.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.kernels import Product
from lorafleet_shard.quantised.packed import Packed
from lorafleet_shard.quantised.sizes import CPU_TILE


def multiplier(weight: Packed, bias: Tensor | None) -> Product:
    height = max(1, CPU_TILE // weight.width)
    tiles = [weight[first : first + height] for first in range(0, len(weight), height)]

    def product(x: Tensor) -> Tensor:
        inputs = weight.arrange(x).float()
        y = torch.cat([F.linear(inputs, tile.values()) for tile in tiles], 1)
        return (y if bias is None else y.add_(bias)).to(x.dtype)

    return product
