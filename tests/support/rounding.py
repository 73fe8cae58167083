"""A back end in PyTorch that rounds to the model's dtype where the Triton kernels do. It serves Llamas only."""

import numpy as np
import torch
import torch.nn.functional as F

from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels import LinearOutput
from lorafleet_shard.lora.weights import LoRAWeights
from lorafleet_shard.warmup.self_check import synthetic


class RoundingBackend:
    """Shows how much error sound kernels have in bfloat16, which Triton's interpreter cannot compute in.

    It is both the runner's back end and the decoder's kernels. Its only adapter is the self-check's synthetic one.
    """

    def __init__(self, model, workspace, monkeypatch):
        self.visible_keys = None  # set it for a fault: tokens then see only so many positions
        self.largest_step = 0
        self._model = model
        self._workspace = workspace
        self._model_config = workspace.model_config
        self._dtype = workspace.device.dtype
        self._blocks = np.zeros((workspace.capacity.rows, workspace.max_blocks_per_row), np.int64)
        self._adapter = LoRAWeights(workspace.model_config.vocab_size)

        def remember(adapter, workspace, install=synthetic.install):
            self._adapter = adapter
            return install(adapter, workspace)

        monkeypatch.setattr(synthetic, "install", remember)

    def set_blocks(self, changes):
        rows, indexes, blocks = changes.T
        self._blocks[rows, indexes] = blocks

    def run(self, x, batch, output_indices, eager):
        self.largest_step = max(self.largest_step, len(x))
        self._batch = batch
        self._adapted = torch.from_numpy(batch.lora_slots > 0).float()[:, None]  # (tokens, 1): 1 with the adapter
        return self._model.forward(x, self)[output_indices]

    def linear(self, x, linear):
        """The delta stays apart, as in a graph, unless there is a gain to apply."""
        y = linear.matmul(x)
        delta = torch.zeros_like(y)
        for module, part in enumerate(delta.split(linear.output_sizes, 1), linear.first_module):
            if update := self._adapter.loras.get(module):
                low = self._round(x.float() @ self._round(update.lora_a).T)
                part += self._adapted * (low @ self._round(update.lora_b * update.scaling).T)
        if linear.first_module not in self._adapter.affines:
            return LinearOutput(y, delta)
        return LinearOutput(self._adjust(y.float() + delta, linear.first_module, weight=1))

    def gated_linear(self, x, gate_up):
        gate, up = _sum(self.linear(x, gate_up)).chunk(2, 1)
        return (F.silu(gate) * up).to(self._dtype)

    def add_norm(self, residual, branch, norm):
        total = residual.float() if branch is None else residual.float() + _sum(branch)
        residual.copy_(total)
        normed = F.rms_norm(total, norm.weight.shape, None, self._model_config.rms_norm_eps)
        if norm.affine_id not in self._adapter.affines:
            return (normed * norm.weight).to(self._dtype)
        return self._adjust(self._round(normed), norm.affine_id, norm.weight)

    def attend(self, qkv, attention):
        num_heads, num_kv_heads, head_dim = attention.shape
        batch = self._batch
        heads = _sum(qkv).view(len(qkv.y), -1, head_dim)
        qk, v = heads.split([num_heads + num_kv_heads, num_kv_heads], 1)
        cos, sin = self._workspace.cos_sin_caches[attention.layer][batch.positions, None].chunk(2, 2)
        x1, x2 = qk.chunk(2, 2)
        rotated = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], 2)
        q, k = self._round(rotated).split([num_heads, num_kv_heads], 1)
        cache = self._workspace.kv_caches[attention.layer]
        cache[:, batch.slot_mapping[0]] = torch.stack([k, v]).to(self._dtype)

        past = np.arange(batch.positions.max() + 1)
        slot_mapping = self._blocks[batch.rows.repeat(batch.query_lens)][:, past // BLOCK_TOKENS] * BLOCK_TOKENS
        keys, values = cache[:, slot_mapping + past % BLOCK_TOKENS].float()  # (tokens, past, KV heads, head size)
        scores = torch.einsum("tkgd,tpkd->tkgp", q.unflatten(1, (num_kv_heads, -1)), keys) * attention.scale
        ages = torch.from_numpy(batch.positions[:, None] - past)[:, None, None]
        scores.masked_fill_((ages < 0) | (ages >= (self.visible_keys or len(past))), -torch.inf)
        weights = (scores - scores.amax(3, keepdim=True)).exp()
        sums = torch.einsum("tkgp,tpkd->tkgd", self._round(weights), values)
        return (sums / weights.sum(3, keepdim=True)).flatten(1).to(self._dtype)

    def _adjust(self, y, affine_id, weight):
        gain, shift = self._round(self._adapter.affines[affine_id])
        return (y * (weight + self._adapted * gain) + self._adapted * shift).to(self._dtype)

    def _round(self, x):
        return x.to(self._dtype).float()


def _sum(projected):
    """A linear layer's output with its LoRA delta, in float32."""
    return projected.y.float() + (0 if projected.delta is None else projected.delta)
