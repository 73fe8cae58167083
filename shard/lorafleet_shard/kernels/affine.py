"""A forward pass in which some adapter has gains or shifts. Other passes never come here, and pay nothing for it."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.kernels import Attention, Kernels, Linear, LinearOutput, Norm, expand_to_qkv


class SupportsAffine(Kernels, Protocol):
    def activate(self, gate_up: LinearOutput) -> Tensor:
        """activation(gate) * up."""

    def apply_affine(self, projected: LinearOutput, affine_id: int, weight: Tensor | None) -> Tensor:
        """In place, y * (weight + gain) + shift, each token with its own adapter's. No weight means 1."""


class AffineKernels:
    def __init__(self, inner: SupportsAffine, model_config: ModelConfig) -> None:
        self._inner = inner
        self._model_config = model_config
        self._ones: Tensor | None = None

    def positions(self) -> Tensor:
        return self._inner.positions()

    def linear(self, x: Tensor, linear: Linear) -> LinearOutput:
        return LinearOutput(self._inner.apply_affine(self._inner.linear(x, linear), linear.first_module, None))

    def gated_linear(self, x: Tensor, gate_up: Linear) -> Tensor:
        return self._inner.activate(self.linear(x, gate_up))

    def attend(self, qkv: LinearOutput, attention: Attention) -> Tensor:
        if attention.qk_norm is not None:
            model_config = self._model_config
            qk = qkv.y.view(len(qkv.y), -1, model_config.head_size)[:, : model_config.heads + model_config.kv_heads]
            qk.copy_(F.rms_norm(qk, (model_config.head_size,), None, model_config.norm_eps))
            self._inner.apply_affine(
                qkv, attention.qk_norm.affine_id, expand_to_qkv(attention.qk_norm.weight, model_config, value=1)
            )
        return self._inner.attend(qkv, attention._replace(qk_norm=None))

    def add_norm(self, residual: Tensor, branch: LinearOutput | None, norm: Norm) -> Tensor:
        if self._ones is None:
            self._ones = torch.ones_like(norm.weight)
        unweighted = self._inner.add_norm(residual, branch, Norm(self._ones, norm.affine_id))
        return self._inner.apply_affine(LinearOutput(unweighted), norm.affine_id, norm.weight)
