"""The forward pass for a step in which some adapter has affines: gains and shifts from DoRA, biases or trained norms.

Other steps never come here, and so pay nothing for them.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.kernels import Attention, Kernels, Linear, LinearOutput, Norm, expand_to_qkv


class SupportsAffine(Kernels, Protocol):
    """The two further operations that `AffineKernels` needs of a back end."""

    def activate(self, gate_up: LinearOutput) -> Tensor:
        """activation(gate) * up."""

    def apply_affine(self, projected: LinearOutput, affine_id: int, weight: Tensor | None) -> Tensor:
        """In place, y * (weight + gain) + shift, with each token's own gain and shift. No weight stands for 1."""


class AffineKernels:
    """Wraps a back end's kernels, and applies each token's affine after every linear layer and norm."""

    def __init__(self, inner: SupportsAffine, model_config: ModelConfig) -> None:
        self._inner = inner
        self._rms_norm_eps = model_config.rms_norm_eps
        self._ones: Tensor | None = None

    def positions(self) -> Tensor:
        return self._inner.positions()

    def linear(self, x: Tensor, linear: Linear) -> LinearOutput:
        return LinearOutput(self._inner.apply_affine(self._inner.linear(x, linear), linear.first_module, None))

    def gated_linear(self, x: Tensor, gate_up: Linear) -> Tensor:
        return self._inner.activate(self.linear(x, gate_up))

    def attend(self, qkv: LinearOutput, attention: Attention) -> Tensor:
        if attention.qk_norm is not None:
            num_heads, num_kv_heads, head_dim = attention.shape
            qk = qkv.y.view(len(qkv.y), -1, head_dim)[:, : num_heads + num_kv_heads]
            qk.copy_(F.rms_norm(qk, (head_dim,), None, self._rms_norm_eps))
            weight = expand_to_qkv(attention.qk_norm.weight, attention.shape, value=1)
            self._inner.apply_affine(qkv, attention.qk_norm.affine_id, weight)
        return self._inner.attend(qkv, attention._replace(qk_norm=None))

    def add_norm(self, residual: Tensor, branch: LinearOutput | None, norm: Norm) -> Tensor:
        if self._ones is None:
            self._ones = torch.ones_like(norm.weight)
        unweighted = self._inner.add_norm(residual, branch, Norm(self._ones, norm.affine_id))
        return self._inner.apply_affine(LinearOutput(unweighted), norm.affine_id, norm.weight)
