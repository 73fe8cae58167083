"""The decoder's operations in plain PyTorch for one whole sequence, with no KV cache, LoRA pool or custom kernel.

Only the base matmuls are the model's own, since its weights exist in no other form.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.config.layer import AttentionShape
from lorafleet_shard.kernels import Attention, Experts, LatentAttention, Linear, LinearOutput, Norm, Recurrence
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.lora.weights import LoRAWeights
from lorafleet_shard.warmup.self_check import latent_attention
from lorafleet_shard.warmup.self_check.recurrence import StateWrites, recur
from lorafleet_shard.warmup.self_check.reference_experts import run_experts

# Gets a layer's index, and its keys and values as (2, tokens, num_kv_heads, head_dim).
ObserveKeysAndValues = Callable[[int, Tensor], None]


class ReferenceKernels:
    """The `Kernels` in ordinary PyTorch, with which the self-check computes what the real ones should give."""

    def __init__(
        self, workspace: Workspace, adapter: LoRAWeights, dtype: torch.dtype, length: int, observe: ObserveKeysAndValues
    ) -> None:
        """All `length` tokens have this adapter. `dtype` is that of the arithmetic between the base matmuls."""
        self._workspace = workspace
        self._model_config = workspace.model_config
        self._adapter = adapter
        self._dtype = dtype
        self._length = length
        self._observe = observe
        self._kv_sources = {layer.kv_source for layer in self._model_config.layers}
        self._shared_kv: dict[int, tuple[Tensor, Tensor]] = {}  # the keys and values of those layers
        self.state_writes: dict[int, StateWrites] = {}  # on the host, by recurrent layer

    def positions(self) -> Tensor:
        return torch.arange(self._length, device=self._workspace.device.torch_device)

    def token_ids(self) -> Tensor:
        return self._workspace.token_ids[: self._length]

    def linear(self, x: Tensor, linear: Linear) -> LinearOutput:
        y = linear.matmul(x.to(self._workspace.device.dtype)).to(self._dtype)
        for module, projection in enumerate(y.split(linear.output_sizes, 1), start=linear.first_module):
            if lora := self._adapter.loras.get(module):
                projection += x.to(y) @ lora.lora_a.to(y).T @ lora.lora_b.to(y).T * lora.scaling
        if linear.first_module in self._adapter.affines:
            gain, shift = self._adapter.affines[linear.first_module].to(y)
            y = y * (1 + gain) + shift
        return LinearOutput(y)

    def gated_linear(self, x: Tensor, gate_up: Linear) -> Tensor:
        gate, up = self.linear(x, gate_up).y.chunk(2, 1)
        return self._activation(gate) * up

    def gate_per_layer_input(self, gate: LinearOutput, projected: Tensor, table: Tensor, token_ids: Tensor) -> Tensor:
        return self._activation(gate.y) * (projected + table[token_ids].to(projected)) / math.sqrt(2)

    def experts(
        self, x: Tensor, logits: LinearOutput, experts: Experts, shared: LinearOutput | None, gate: LinearOutput | None
    ) -> Tensor:
        out = run_experts(x.to(self._dtype), logits.y, experts, self._adapter)
        if shared is not None:
            out += shared.y if gate is None else gate.y.sigmoid() * shared.y
        return out

    def attend(self, qkv: LinearOutput, attention: Attention) -> Tensor:
        num_heads, num_kv_heads, head_dim = attention.shape
        length = len(qkv.y)
        heads = qkv.y.to(self._dtype).view(length, -1, head_dim).transpose(0, 1)  # (heads, tokens, head_dim)
        new_kv_heads = attention.projected_shape.num_kv_heads
        q, k, v = heads.split([num_heads, new_kv_heads, new_kv_heads])
        if attention.value_norm:
            v = self._norm(v, v.new_ones(head_dim))
        if attention.qk_norm is not None:
            q = self._norm(q, attention.qk_norm.weight[0])
            k = self._norm(k, attention.qk_norm.weight[1])
        if (cos_sin_cache := self._workspace.cos_sin_caches[attention.layer]) is not None:
            q = _apply_rope(q, cos_sin_cache[:length])
            k = _apply_rope(k, cos_sin_cache[:length])
        if (query_scales := self._workspace.query_scales) is not None:
            q = q * query_scales[:length, None].to(q)
        if attention.shares_kv:
            k, v = self._shared_kv[attention.layer]
        else:
            self._observe(attention.layer, torch.stack([k, v]).transpose(1, 2))
        if attention.layer in self._kv_sources:
            self._shared_kv[attention.layer] = k, v

        # Grouped-query attention: each query head gets a copy of its KV head.
        k = k.repeat_interleave(num_heads // num_kv_heads, 0)
        v = v.repeat_interleave(num_heads // num_kv_heads, 0)
        window = attention.sliding_window or length
        visible = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)  # causal, within the window
        scores = q * attention.scale @ k.mT  # (num_heads, queries, keys)
        if attention.softcap:
            scores = attention.softcap * (scores / attention.softcap).tanh()
        scores = scores.masked_fill(~visible, -torch.inf)
        if attention.sinks is not None:
            scores = torch.cat([scores, attention.sinks.to(scores)[:, None, None].expand(-1, length, 1)], 2)
        weights = scores.softmax(2)[:, :, :length]
        return torch.matmul(weights, v).transpose(0, 1).flatten(1)

    def attend_latent(
        self, queries: LinearOutput, latents: Tensor, rope_keys: LinearOutput, attention: LatentAttention
    ) -> Tensor:
        cos_sin_cache = self._workspace.cos_sin_caches[attention.layer]
        assert cos_sin_cache is not None
        cos_sin = cos_sin_cache[: len(latents)]
        rotated = latent_attention.rotate(rope_keys.y, cos_sin, attention.rope_interleave)
        self._observe(attention.layer, torch.cat([latents, rotated], 1)[None, :, None])
        expanded = self.linear(latents, latent_attention.kv_b_proj(attention)).y
        return latent_attention.attend_expanded(queries.y, expanded, rotated, cos_sin, attention)

    def drop_gates(self, projected: LinearOutput, shape: AttentionShape) -> Tensor:
        heads = projected.y.view(self._length, -1, shape.head_dim)
        return torch.cat([heads[:, : 2 * shape.num_heads : 2], heads[:, 2 * shape.num_heads :]], 1).flatten(1)

    def apply_gates(self, projected: LinearOutput, attended: Tensor, shape: AttentionShape) -> Tensor:
        heads = projected.y.view(self._length, -1, shape.head_dim)
        return attended * heads[:, 1 : 2 * shape.num_heads : 2].flatten(1).sigmoid()

    def recur(self, qkv: LinearOutput, gates: LinearOutput, recurrence: Recurrence) -> Tensor:
        out, writes = recur(qkv.y.float(), gates.y.float(), recurrence, self._model_config.rms_norm_eps)
        self.state_writes[recurrence.layer] = StateWrites(*(tensor.cpu() for tensor in writes))
        weight, affine_id, _ = recurrence.norm
        gain, shift = self._adapter.affines.get(affine_id, torch.zeros(2)).to(out)
        return torch.addcmul(shift, out, weight + gain).to(self._dtype)

    def squared_relu(self, up: LinearOutput) -> Tensor:
        return up.y.relu().square()

    def add(self, residual: Tensor, branch: LinearOutput) -> None:
        residual += branch.y

    def add_norm(self, residual: Tensor, branch: LinearOutput | None, norm: Norm) -> Tensor:
        if branch is not None:
            self.add(residual, branch)
        if norm.input_scale is not None:
            residual *= norm.input_scale
        x = residual.to(self._dtype)
        if norm.affine_id not in self._adapter.affines:
            return self._norm(x, norm.weight)
        gain, shift = self._adapter.affines[norm.affine_id].to(x)
        return self._norm(x, norm.weight + gain).add(shift)

    def _activation(self, gate: Tensor) -> Tensor:
        return F.gelu(gate, approximate="tanh") if self._model_config.use_gelu else F.silu(gate)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight.to(x), self._model_config.rms_norm_eps)


def _apply_rope(heads: Tensor, cos_sin: Tensor) -> Tensor:
    """RoPE in the GPT-NeoX style. `heads` is (heads, tokens, head_dim), and `cos_sin` is (tokens, rotary_dim)."""
    rotary_dim = cos_sin.shape[1]
    cos, sin = cos_sin.to(heads).chunk(2, 1)
    x1, x2, unrotated = heads.tensor_split([rotary_dim // 2, rotary_dim], 2)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, unrotated], 2)
