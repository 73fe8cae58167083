"""The decoder's operations for one whole sequence, with no cache, pool or kernel of this project."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.kernels import Attention, Linear, LinearOutput, Norm
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.lora.weights import LoRAWeights

ObserveKeysAndValues = Callable[[int, Tensor], None]  # gets a layer's number, and its (2, tokens, KV heads, head size)


class ReferenceKernels:
    """The `Kernels` in ordinary PyTorch, with which the self-check computes what the real ones should give."""

    def __init__(
        self, workspace: Workspace, adapter: LoRAWeights, dtype: torch.dtype, length: int, observe: ObserveKeysAndValues
    ) -> None:
        """`dtype` is that of the arithmetic between the base products."""
        self._workspace = workspace
        self._model_config = workspace.model_config
        self._adapter = adapter
        self._dtype = dtype
        self._length = length
        self._observe = observe

    def positions(self) -> Tensor:
        return torch.arange(self._length, device=self._workspace.device.torch_device)

    def linear(self, x: Tensor, linear: Linear) -> LinearOutput:
        y = linear.matmul(x.to(self._workspace.device.dtype)).to(self._dtype)
        for module, part in enumerate(y.split(linear.output_sizes, 1), linear.first_module):
            if update := self._adapter.loras.get(module):
                part += x.to(y) @ update.lora_a.to(y).T @ update.lora_b.to(y).T * update.scaling
        if linear.first_module in self._adapter.affines:
            gain, shift = self._adapter.affines[linear.first_module].to(y)
            y = y * (1 + gain) + shift
        return LinearOutput(y)

    def gated_linear(self, x: Tensor, gate_up: Linear) -> Tensor:
        gate, up = self.linear(x, gate_up).y.chunk(2, 1)
        return (F.gelu(gate, approximate="tanh") if self._model_config.use_gelu else F.silu(gate)) * up

    def attend(self, qkv: LinearOutput, attention: Attention) -> Tensor:
        num_heads, num_kv_heads, head_dim = attention.shape
        length = len(qkv.y)
        heads = qkv.y.to(self._dtype).view(length, -1, head_dim).transpose(0, 1)
        q, k, v = heads.split([num_heads, num_kv_heads, num_kv_heads])
        if attention.qk_norm is not None:
            q = self._norm(q, attention.qk_norm.weight[0])
            k = self._norm(k, attention.qk_norm.weight[1])
        if (cos_sin_cache := self._workspace.cos_sin_caches[attention.layer]) is not None:
            cos, sin = cos_sin_cache[:length].to(q).chunk(2, 1)
            pieces = (x.tensor_split([cos.shape[1], cos_sin_cache.shape[1]], 2) for x in (q, k))
            q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2) for a, b, rest in pieces)
        self._observe(attention.layer, torch.stack([k, v]).transpose(1, 2))
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        seen = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - (attention.sliding_window or length))
        scores = q * attention.scale @ k.mT
        if attention.softcap:
            scores = attention.softcap * (scores / attention.softcap).tanh()
        return torch.matmul(scores.masked_fill(~seen, -torch.inf).softmax(2), v).transpose(0, 1).flatten(1)

    def add_norm(self, residual: Tensor, branch: LinearOutput | None, norm: Norm) -> Tensor:
        if branch is not None:
            residual += branch.y
        x = residual.to(self._dtype)
        if norm.affine_id not in self._adapter.affines:
            return self._norm(x, norm.weight)
        gain, shift = self._adapter.affines[norm.affine_id].to(x)
        return self._norm(x, norm.weight + gain).add(shift)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight.to(x), self._model_config.rms_norm_eps)
