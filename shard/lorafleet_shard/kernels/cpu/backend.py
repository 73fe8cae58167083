"""One forward pass in PyTorch's CPU operators."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.kernels import Batch, Forward, Ints, Layer, Linear, Product, Projected
from lorafleet_shard.kernels.cpu.attention import Attention
from lorafleet_shard.kernels.cpu.lora import Lora
from lorafleet_shard.kernels.memory import Memory


def multiplier(weight: Tensor, bias: Tensor | None) -> Product:
    """Packed for oneDNN where that works. Its operators are private to PyTorch, so they are tried first."""
    if weight.dtype == torch.float32:
        try:
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
            pointwise = torch.ops.mkldnn._linear_pointwise.default
            pointwise(weight[:1], packed, bias, "none", [], "")
        except (AttributeError, RuntimeError):
            pass
        else:
            return lambda x: pointwise(x, packed, bias, "none", [], "")
    return lambda x: F.linear(x, weight, bias)


class CpuBackend:
    def __init__(self, forward: Forward, memory: Memory) -> None:
        self._forward, self._memory = forward, memory
        self._blocks = np.zeros((memory.capacity.rows, memory.row_blocks), np.int32)
        self._lora = Lora(memory.model, memory.pool)

    def set_blocks(self, changes: Ints) -> None:
        self._blocks[changes[:, 0], changes[:, 1]] = changes[:, 2]

    def run(self, tokens: Tensor, batch: Batch, eager: bool) -> Tensor:
        self._lora.plan(np.repeat(batch.slots, batch.counts))
        attention = Attention(self._memory, batch, self._blocks)
        return self._forward(tokens, CpuKernels(self._lora, attention, self._memory.model.norm_eps))

    def noise(self, keys: Ints, vocab: int) -> Tensor:
        rows = [np.random.default_rng(key).random(vocab, np.float32) for key in keys.view(np.uint64).tolist()]
        return torch.from_numpy(np.stack(rows))

    def capture(self) -> int:
        return 0


class CpuKernels:
    def __init__(self, lora: Lora, attention: Attention, eps: float) -> None:
        self._lora, self._attention, self._eps = lora, attention, eps

    def linear(self, x: Tensor, linear: Linear) -> Projected:
        y = linear.product(x)
        self._lora.add(y, x, linear)
        return Projected(y)

    def gated(self, x: Tensor, gate_up: Linear) -> Tensor:
        gate, up = self.linear(x, gate_up).y.chunk(2, 1)
        return F.silu(gate).mul_(up)

    def attend(self, qkv: Projected, layer: Layer) -> Tensor:
        return self._attention.attend(qkv.y, layer)

    def add_norm(self, residual: Tensor, branch: Projected | None, weight: Tensor) -> Tensor:
        if branch is not None:
            residual += branch.y
        return F.rms_norm(residual, weight.shape, weight, self._eps)
