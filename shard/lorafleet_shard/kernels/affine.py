"""The forward pass for a step in which some adapter has affines: gains and shifts from DoRA, biases or trained norms.

An affine changes the output of one linear layer or norm, element by element; see `LoRAWeights`. Each such place in the
model has an affine id, which for a linear layer is its first module's id. Steps without such an adapter never come
here, and so pay nothing for them.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.config.layer import AttentionShape
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.kernels import (
    Attention,
    Experts,
    Kernels,
    LatentAttention,
    Linear,
    LinearOutput,
    Norm,
    Recurrence,
    expand_to_qkv,
)


class SupportsAffine(Kernels, Protocol):
    """The two further operations that `AffineKernels` needs of a back end."""

    def activate(self, gate_up: LinearOutput) -> Tensor:
        """activation(gate) * up, from (tokens, 2 * intermediate_size) to (tokens, intermediate_size)."""

    def apply_affine(self, projected: LinearOutput, affine_id: int, weight: Tensor | None) -> Tensor:
        """In place, y * (weight + gain) + shift, with the gain and the shift of each token's own adapter.

        Any LoRA delta is added to y first. `weight` is a norm's (width,) weight, or None for ones.
        """


class AffineKernels:
    """Wraps a back end's kernels, and applies each token's affine after every linear layer and norm."""

    def __init__(self, inner: SupportsAffine, model_config: ModelConfig) -> None:
        self._inner = inner
        self._rms_norm_eps = model_config.rms_norm_eps
        self._ones: dict[int, Tensor] = {}  # by width

    def positions(self) -> Tensor:
        return self._inner.positions()

    def token_ids(self) -> Tensor:
        return self._inner.token_ids()

    def add(self, residual: Tensor, branch: LinearOutput) -> None:
        self._inner.add(residual, branch)

    def gate_per_layer_input(self, gate: LinearOutput, projected: Tensor, table: Tensor, token_ids: Tensor) -> Tensor:
        return self._inner.gate_per_layer_input(gate, projected, table, token_ids)

    def drop_gates(self, projected: LinearOutput, shape: AttentionShape) -> Tensor:
        return self._inner.drop_gates(projected, shape)

    def apply_gates(self, projected: LinearOutput, attended: Tensor, shape: AttentionShape) -> Tensor:
        return self._inner.apply_gates(projected, attended, shape)

    def squared_relu(self, up: LinearOutput) -> Tensor:
        return self._inner.squared_relu(up)

    def linear(self, x: Tensor, linear: Linear) -> LinearOutput:
        projected = self._inner.linear(x, linear)
        return LinearOutput(self._inner.apply_affine(projected, affine_id=linear.first_module, weight=None))

    def gated_linear(self, x: Tensor, gate_up: Linear) -> Tensor:
        return self._inner.activate(self.linear(x, gate_up))

    def experts(
        self, x: Tensor, logits: LinearOutput, experts: Experts, shared: LinearOutput | None, gate: LinearOutput | None
    ) -> Tensor:
        return self._inner.experts(x, logits, experts, shared, gate)

    def attend(self, qkv: LinearOutput, attention: Attention) -> Tensor:
        if attention.qk_norm is not None:
            # The fused kernel knows only the base model's QK-norm weight. So PyTorch normalises the heads here with no
            # weight, and the affine applies the weight together with each adapter's change to it.
            num_heads, num_kv_heads, head_dim = attention.projected_shape
            qk = qkv.y.view(len(qkv.y), -1, head_dim)[:, : num_heads + num_kv_heads]
            qk.copy_(F.rms_norm(qk, (head_dim,), None, self._rms_norm_eps))
            weight = expand_to_qkv(attention.qk_norm.weight, attention.projected_shape, value=1)
            self._inner.apply_affine(qkv, attention.qk_norm.affine_id, weight)
        return self._inner.attend(qkv, attention._replace(qk_norm=None))

    def attend_latent(
        self, queries: LinearOutput, latents: Tensor, rope_keys: LinearOutput, attention: LatentAttention
    ) -> Tensor:
        return self._inner.attend_latent(queries, latents, rope_keys, attention)

    def recur(self, qkv: LinearOutput, gates: LinearOutput, recurrence: Recurrence) -> Tensor:
        norm = recurrence.norm
        unweighted = self._inner.recur(qkv, gates, recurrence._replace(norm=self._unweighted(norm)))
        return self._inner.apply_affine(LinearOutput(unweighted), norm.affine_id, norm.weight)

    def add_norm(self, residual: Tensor, branch: LinearOutput | None, norm: Norm) -> Tensor:
        unweighted = self._inner.add_norm(residual, branch, self._unweighted(norm))
        return self._inner.apply_affine(LinearOutput(unweighted), norm.affine_id, norm.weight)

    def _unweighted(self, norm: Norm) -> Norm:
        """The norm with a weight of ones. The real weight is left to the affine, which adds the gain to it."""
        width = len(norm.weight)
        if width not in self._ones:
            self._ones[width] = torch.ones_like(norm.weight)
        return norm._replace(weight=self._ones[width])
