"""The base model's products on a GPU: Triton kernels for a quantised weight, and PyTorch's own GEMM for any other."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.kernels import Matmul
from lorafleet_shard.kernels.triton import quantized
from lorafleet_shard.quantization.weight import QuantizedWeight


class GpuMatmul:
    """The GPU's `Matmul`. It keeps the weight as it was given, which is how the kernels for experts read it."""

    def __init__(self, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias
        self._product: Matmul
        if isinstance(weight, QuantizedWeight):
            self._product = quantized.make_matmul(weight, bias)
        else:
            self._product = partial(F.linear, weight=weight, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x)
