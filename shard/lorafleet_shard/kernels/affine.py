"""A forward pass in which some adapter has gains or shifts. Other passes never come here, and pay nothing for it."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.kernels import Attention, Kernels, Linear, Norm, Projected, over_heads


class Extensible(Kernels, Protocol):
    def activate(self, gate_up: Projected) -> Tensor:
        """activation(gate) * up."""

    def adjust(self, projected: Projected, site: int, weight: Tensor | None) -> Tensor:
        """In place, y * (weight + gain) + shift, each token with its own adapter's. No weight means 1."""


class Extended:
    def __init__(self, inner: Extensible, model: ModelConfig) -> None:
        self._inner = inner
        self._model = model
        self._ones: Tensor | None = None

    def positions(self) -> Tensor:
        return self._inner.positions()

    def linear(self, x: Tensor, linear: Linear) -> Projected:
        return Projected(self._inner.adjust(self._inner.linear(x, linear), linear.module, None))

    def gated(self, x: Tensor, gate_up: Linear) -> Tensor:
        return self._inner.activate(self.linear(x, gate_up))

    def attend(self, qkv: Projected, attention: Attention) -> Tensor:
        if attention.qk_norm is not None:
            model = self._model
            qk = qkv.y.view(len(qkv.y), -1, model.head_size)[:, : model.heads + model.kv_heads]
            qk.copy_(F.rms_norm(qk, (model.head_size,), None, model.norm_eps))
            self._inner.adjust(qkv, attention.qk_norm.site, over_heads(attention.qk_norm.weight, model, value=1))
        return self._inner.attend(qkv, attention._replace(qk_norm=None))

    def add_norm(self, residual: Tensor, branch: Projected | None, norm: Norm) -> Tensor:
        if self._ones is None:
            self._ones = torch.ones_like(norm.weight)
        unweighted = self._inner.add_norm(residual, branch, Norm(self._ones, norm.site))
        return self._inner.adjust(Projected(unweighted), norm.site, norm.weight)
