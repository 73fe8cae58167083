"""One forward pass as kernel launches. Jobs and arguments follow from the plan's shape, never from its contents."""

import math

import torch
from torch import Tensor

from lorafleet_shard.kernels import Attention, Linear, LinearOutput, Norm
from lorafleet_shard.kernels.cpu import library
from lorafleet_shard.kernels.cpu.buffers import ActivationBuffers
from lorafleet_shard.kernels.cpu.matmul import PanelMatmul
from lorafleet_shard.kernels.cpu.plan import Plan
from lorafleet_shard.kernels.cpu.thread_pool import ThreadPool
from lorafleet_shard.kernels.workspace import Workspace

JOB_TOKENS = 16  # the most in one job of a pointwise kernel


class CpuKernels:
    """The `Kernels` for a CPU, bound to whichever batch its `plan` was last filled with.

    Activations are always float32. The KV cache, the LoRA pool and the norms' weights have the model's dtype.
    """

    def __init__(
        self, workspace: Workspace, block_table: Tensor, thread_pool: ThreadPool, buffers: ActivationBuffers
    ) -> None:
        self.plan = Plan(workspace)
        self._workspace = workspace
        self._model_config = workspace.model_config
        self._block_table = block_table
        self._thread_pool = thread_pool
        self._buffers = buffers
        self._kv_caches = [tuple(cache) for cache in workspace.kv_caches]  # each layer's (keys, values)
        pool = workspace.pool
        page_shift = pool.layout.page_tiles.bit_length() - 1
        self._pool = (pool.pages, pool.page_table, pool.page_table.stride(0), page_shift, pool.layout.width)

        # All are loaded now, so that none compiles while serving.
        stored = workspace.device.dtype_name
        self._lora = library.load("lora.add_lora", stored)
        self._adjust = library.load("lora.adjust", stored)
        self._rope_and_store = library.load("attention.rope_and_store", stored)
        self._attend = library.load("attention.attend", stored)
        self._add_norm = library.load("pointwise.add_norm", stored)
        self._activate = library.load("pointwise.activate")

    def positions(self) -> Tensor:
        return self.plan.positions[: self.plan.tokens]

    def linear(self, x: Tensor, linear: Linear) -> LinearOutput:
        x = _float32(x)
        if isinstance(linear.matmul, PanelMatmul):
            y = linear.matmul.launch(self._thread_pool, x, self._buffers.empty)
        else:  # a `ConcatenatedMatmul`
            y = linear.matmul(x)
        if self.plan.span_count:
            self._add_lora(x, y, linear)
        return LinearOutput(y)

    def gated_linear(self, x: Tensor, gate_up: Linear) -> Tensor:
        return self.activate(self.linear(x, gate_up))

    def activate(self, gate_up: LinearOutput) -> Tensor:
        tokens = len(gate_up.y)
        size = gate_up.y.shape[1] // 2
        out = self._buffers.empty(tokens, size)
        self._thread_pool.launch(
            self._activate, self._jobs(tokens), gate_up.y, out, tokens, size, self._model_config.use_gelu
        )
        return out

    def attend(self, qkv: LinearOutput, attention: Attention) -> Tensor:
        plan = self.plan
        shape = attention.shape
        keys, values = self._kv_caches[attention.layer]
        qk_norm = attention.qk_norm.weight if attention.qk_norm else None
        cos_sin_cache = self._workspace.cos_sin_caches[attention.layer]
        rotary_pairs = 0 if cos_sin_cache is None else cos_sin_cache.shape[1] // 2
        queries = self._buffers.empty(plan.tokens, shape.num_heads * shape.head_dim)
        out = self._buffers.empty(plan.tokens, shape.num_heads * shape.head_dim)
        self._thread_pool.launch(
            self._rope_and_store, self._jobs(plan.tokens), _float32(qkv.y), queries, keys, values, plan.tokens,
            plan.positions, plan.slot_mapping, *shape, qk_norm, self._model_config.rms_norm_eps,
            cos_sin_cache, rotary_pairs, attention.scale,
        )  # fmt: skip
        self._thread_pool.launch(
            self._attend, plan.item_count * shape.num_kv_heads, queries, out, keys, values, plan.tokens,
            plan.items, self._block_table, self._block_table.stride(0), *shape,
            attention.sliding_window, attention.softcap,
        )  # fmt: skip
        return out

    def add_norm(self, residual: Tensor, branch: LinearOutput | None, norm: Norm) -> Tensor:
        tokens, size = residual.shape
        out = self._buffers.empty(tokens, size)
        self._thread_pool.launch(
            self._add_norm, self._jobs(tokens), residual, branch.y if branch else None, out, tokens, size,
            norm.weight, self._model_config.rms_norm_eps,
        )  # fmt: skip
        return out

    def apply_affine(self, projected: LinearOutput, affine_id: int, weight: Tensor | None) -> Tensor:
        tokens, size = projected.y.shape
        self._thread_pool.launch(
            self._adjust, self._jobs(tokens), projected.y, tokens, size, weight, affine_id,
            self.plan.lora_slots, *self._pool, self._workspace.pool.affine_table, self._model_config.num_affines,
        )  # fmt: skip
        return projected.y

    def _add_lora(self, x: Tensor, y: Tensor, linear: Linear) -> None:
        """y += x @ A.T @ B.T, each token with its own adapter."""
        plan = self.plan
        projections = len(linear.output_sizes)
        outputs = (*linear.output_sizes, 0, 0)[:3]
        # Where spans are plenty, one job takes all of a span's projections, which follow each other in the pool.
        span_jobs = 1 if plan.span_count >= 4 * self._thread_pool.size else projections
        self._thread_pool.launch(
            self._lora, plan.span_count * span_jobs, x, y, x.shape[1], *outputs, linear.first_module, projections,
            plan.spans, span_jobs, *self._pool, self._workspace.pool.module_table, self._model_config.num_modules,
        )  # fmt: skip

    def _jobs(self, tokens: int) -> int:
        return max(min(tokens, self._thread_pool.size), math.ceil(tokens / JOB_TOKENS))


def _float32(x: Tensor) -> Tensor:
    """The fused decoder's activations are so already. A Transformers class's have the model's dtype."""
    return x if x.dtype == torch.float32 else x.float()
