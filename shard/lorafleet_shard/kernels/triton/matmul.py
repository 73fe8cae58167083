"""The base model's products on a GPU: Triton kernels for a quantised weight, and PyTorch's own GEMM for any other."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.kernels import Matmul
from lorafleet_shard.kernels.triton import quantized
from lorafleet_shard.quantization.weight import QuantizedWeight


class GpuMatmul:
    """The GPU's `Matmul`. It does not repack the weight, so the kernels for experts can read it too."""

    def __init__(self, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> None:
        self.weight = weight.compacted() if isinstance(weight, QuantizedWeight) else weight
        self.bias = bias
        self._product: Matmul
        if isinstance(self.weight, QuantizedWeight):
            self._product = quantized.make_matmul(self.weight, bias)
        else:
            self._product = partial(F.linear, weight=self.weight, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x)
