"""One forward pass as kernel launches. Jobs and arguments follow from the plan's shape, never from its contents."""

import math

import torch
from torch import Tensor

from lorafleet_shard.kernels import Attention, Linear, Norm, Projected
from lorafleet_shard.kernels.cpu import library
from lorafleet_shard.kernels.cpu.buffers import Buffers
from lorafleet_shard.kernels.cpu.matmul import PanelMatmul
from lorafleet_shard.kernels.cpu.plan import Plan
from lorafleet_shard.kernels.cpu.team import Team
from lorafleet_shard.kernels.workspace import Memory

JOB_TOKENS = 16  # the most in one job of a pointwise kernel


class CpuKernels:
    """Activations are float32, whatever the model's dtype. That is the type of the KV cache, the pool and the norms."""

    def __init__(self, memory: Memory, blocks: Tensor, team: Team, buffers: Buffers) -> None:
        self.plan = Plan(memory)
        self._memory = memory
        self._model = memory.model
        self._blocks = blocks
        self._team = team
        self._buffers = buffers
        self._layers = [tuple(layer) for layer in memory.kv]  # (keys, values)
        pool = memory.pool
        page_shift = pool.layout.page_tiles.bit_length() - 1
        self._pool = (pool.pages, pool.page_table, pool.page_table.stride(0), page_shift, pool.layout.width)

        # All are loaded now, so that none compiles while serving.
        stored = memory.device.dtype_name
        self._lora = library.load("lora.add_lora", stored)
        self._adjust = library.load("lora.adjust", stored)
        self._rope_and_store = library.load("attention.rope_and_store", stored)
        self._attend = library.load("attention.attend", stored)
        self._add_norm = library.load("pointwise.add_norm", stored)
        self._activate = library.load("pointwise.activate")

    def positions(self) -> Tensor:
        return self.plan.positions[: self.plan.tokens]

    def linear(self, x: Tensor, linear: Linear) -> Projected:
        x = _float32(x)
        if isinstance(linear.product, PanelMatmul):
            y = linear.product.launch(self._team, x, self._buffers.empty)
        else:  # projections in different formats, which PyTorch joins
            self._team.note_other_work()
            y = linear.product(x)
        if self.plan.span_count:
            self._add_lora(x, y, linear)
        return Projected(y)

    def gated(self, x: Tensor, gate_up: Linear) -> Tensor:
        return self.activate(self.linear(x, gate_up))

    def activate(self, gate_up: Projected) -> Tensor:
        tokens = len(gate_up.y)
        size = gate_up.y.shape[1] // 2
        out = self._buffers.empty(tokens, size)
        self._team.launch(self._activate, self._jobs(tokens), gate_up.y, out, tokens, size, self._model.gelu)
        return out

    def attend(self, qkv: Projected, attention: Attention) -> Tensor:
        model = self._model
        plan = self.plan
        keys, values = self._layers[attention.layer]
        heads = (model.heads, model.kv_heads, model.head_size)
        qk_norm = attention.qk_norm.weight if attention.qk_norm else None
        angles = self._memory.angles(attention.window)
        pairs = 0 if angles is None else angles.shape[1] // 2
        queries = self._buffers.empty(plan.tokens, model.heads * model.head_size)
        out = self._buffers.empty(plan.tokens, model.heads * model.head_size)
        self._team.launch(
            self._rope_and_store, self._jobs(plan.tokens), _float32(qkv.y), queries, keys, values, plan.tokens,
            plan.positions, plan.places, *heads, qk_norm, model.norm_eps, angles, pairs, attention.scale,
        )  # fmt: skip
        self._team.launch(
            self._attend, plan.item_count * model.kv_heads, queries, out, keys, values, plan.tokens,
            plan.items, self._blocks, self._blocks.stride(0), *heads, attention.window, attention.cap,
        )  # fmt: skip
        return out

    def add_norm(self, residual: Tensor, branch: Projected | None, norm: Norm) -> Tensor:
        tokens, size = residual.shape
        out = self._buffers.empty(tokens, size)
        self._team.launch(
            self._add_norm, self._jobs(tokens), residual, branch.y if branch else None, out, tokens, size,
            norm.weight, self._model.norm_eps,
        )  # fmt: skip
        return out

    def adjust(self, projected: Projected, site: int, weight: Tensor | None) -> Tensor:
        tokens, size = projected.y.shape
        self._team.launch(
            self._adjust, self._jobs(tokens), projected.y, tokens, size, weight, site,
            self.plan.slots, *self._pool, self._memory.pool.sites, self._model.sites,
        )  # fmt: skip
        return projected.y

    def _add_lora(self, x: Tensor, y: Tensor, linear: Linear) -> None:
        """y += x @ A.T @ B.T, each token with its own adapter."""
        plan = self.plan
        projections = len(linear.outputs)
        outputs = (*linear.outputs, 0, 0)[:3]
        # Where spans are plenty, one job takes all of a span's projections, which follow each other in the pool.
        span_jobs = 1 if plan.span_count >= 4 * self._team.threads else projections
        self._team.launch(
            self._lora, plan.span_count * span_jobs, x, y, x.shape[1], *outputs, linear.module, projections,
            plan.spans, span_jobs, *self._pool, self._memory.pool.modules, self._model.modules,
        )  # fmt: skip

    def _jobs(self, tokens: int) -> int:
        return max(min(tokens, self._team.threads), math.ceil(tokens / JOB_TOKENS))


def _float32(x: Tensor) -> Tensor:
    """The fused decoder's activations are so already. A Transformers class's have the model's dtype."""
    return x if x.dtype == torch.float32 else x.float()
