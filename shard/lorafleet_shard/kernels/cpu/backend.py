"""One forward pass in PyTorch's CPU operators."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.kernels import Attention, Batch, Forward, Ints, Linear, Norm, Projected, runs
from lorafleet_shard.kernels.cpu.attention import Cache
from lorafleet_shard.kernels.cpu.lora import Lora
from lorafleet_shard.kernels.extended import Extended
from lorafleet_shard.kernels.memory import Memory


class CpuBackend:
    def __init__(self, forward: Forward, memory: Memory) -> None:
        self._forward, self._memory = forward, memory
        self._blocks = np.zeros((memory.capacity.rows, memory.row_blocks), np.int32)
        self._lora = Lora(memory.model, memory.pool)

    def set_blocks(self, changes: Ints) -> None:
        self._blocks[changes[:, 0], changes[:, 1]] = changes[:, 2]

    def run(self, x: Tensor, batch: Batch, wanted: Ints, eager: bool) -> Tensor:
        memory = self._memory
        self._lora.plan(batch.slots)
        kernels = CpuKernels(memory, self._lora, Cache(memory, batch, self._blocks), batch)
        extended = memory.pool.has_sites[batch.slots].any()
        hidden = self._forward(x, Extended(kernels, memory.model) if extended else kernels, None)
        return hidden.index_select(0, torch.from_numpy(wanted))

    def noise(self, keys: Ints, vocab: int) -> Tensor:
        rows = [np.random.default_rng(key).random(vocab, np.float32) for key in keys.view(np.uint64).tolist()]
        return torch.from_numpy(np.stack(rows))

    def capture(self) -> int:
        return 0


class CpuKernels:
    def __init__(self, memory: Memory, lora: Lora, cache: Cache, batch: Batch) -> None:
        self._pool, self._eps, self._gelu = memory.pool, memory.model.norm_eps, memory.model.gelu
        self._lora, self._cache, self._positions, slots = lora, cache, batch.positions, batch.slots
        self._spans = [(slots[first], slice(first, first + count)) for first, count in zip(*runs(slots), strict=True)]

    def positions(self) -> Tensor:
        return torch.from_numpy(self._positions)

    def linear(self, x: Tensor, linear: Linear) -> Projected:
        y = linear.product(x)
        self._lora.add(y, x, linear)
        return Projected(y)

    def gated(self, x: Tensor, gate_up: Linear) -> Tensor:
        return self.activate(self.linear(x, gate_up))

    def activate(self, gate_up: Projected) -> Tensor:
        gate, up = gate_up.y.chunk(2, 1)
        return (F.gelu(gate, approximate="tanh") if self._gelu else F.silu(gate)).mul_(up)

    def attend(self, qkv: Projected, attention: Attention) -> Tensor:
        return self._cache.attend(qkv.y, attention)

    def add_norm(self, residual: Tensor, branch: Projected | None, norm: Norm) -> Tensor:
        if branch is not None:
            residual += branch.y
        return F.rms_norm(residual, norm.weight.shape, norm.weight, self._eps)

    def adjust(self, projected: Projected, site: int, weight: Tensor | None) -> Tensor:
        y, pool = projected.y, self._pool
        for slot, tokens in self._spans:
            if (first := pool.contents[slot].sites.get(site)) is not None:
                gain, shift = pool.lines(slot, first, 2 * pool.layout.columns(y.shape[1])).view(2, -1)
                y[tokens] = torch.addcmul(y[tokens] if weight is None else y[tokens] * weight, y[tokens], gain) + shift
            elif weight is not None:
                y[tokens] *= weight
        return y
