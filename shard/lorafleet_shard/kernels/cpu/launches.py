"""Turns each operation of a forward pass into launches of the CPU's kernels.

A launch is a kernel, a number of jobs, and the arguments that follow `job` and `jobs` in its signature in `source`.
All of these follow from the plan's shape, never from its contents, so that a graph can replay them.
"""

import math

import torch
from torch import Tensor

from lorafleet_shard.config.layer import AttentionShape
from lorafleet_shard.kernels import Attention, Experts, LatentAttention, Linear, LinearOutput, Norm, Recurrence
from lorafleet_shard.kernels.cpu import library
from lorafleet_shard.kernels.cpu.buffers import ActivationBuffers
from lorafleet_shard.kernels.cpu.expert_launches import CpuExperts
from lorafleet_shard.kernels.cpu.latent_attention import LatentAttentionLauncher
from lorafleet_shard.kernels.cpu.matmul import PanelMatmul
from lorafleet_shard.kernels.cpu.plan import Plan
from lorafleet_shard.kernels.cpu.recurrent import RecurrentLaunches
from lorafleet_shard.kernels.cpu.thread_pool import ThreadPool
from lorafleet_shard.kernels.workspace import Workspace

JOB_TOKENS = 16  # the most tokens in one job of a kernel that works token by token
MANY_SPANS_PER_THREAD = 4  # from this many on, whole spans are enough jobs to keep all threads busy


class CpuKernels:
    """The `Kernels` for a CPU, bound to whichever batch its `plan` was last filled with.

    Activations are always float32. The KV cache, the LoRA pool and the norms' weights have the model's dtype.
    """

    def __init__(
        self, workspace: Workspace, block_tables: list[Tensor], thread_pool: ThreadPool, buffers: ActivationBuffers
    ) -> None:
        self.plan = Plan(workspace)
        self._workspace = workspace
        self._model_config = workspace.model_config
        self._block_tables = block_tables
        self._thread_pool = thread_pool
        self._buffers = buffers
        self._experts = CpuExperts(workspace, self.plan, thread_pool, buffers)
        self._kv_caches = [tuple(cache) for cache in workspace.kv_caches]  # each layer's (keys, values)
        pool = workspace.pool
        page_shift = pool.layout.page_tiles.bit_length() - 1  # log2 of the tiles in a page
        # The arguments by which a kernel finds an adapter's tiles.
        self._pool_arguments = (pool.pages, pool.page_table, pool.page_table.stride(0), page_shift, pool.layout.width)

        # All kernels are loaded here, so that none compiles while serving.
        dtype_name = workspace.device.dtype_name
        self._lora_kernel = library.load("lora.add_lora", dtype_name)
        self._affine_kernel = library.load("lora.adjust", dtype_name)
        self._rope_and_store_kernel = library.load("attention.rope_and_store", dtype_name)
        self._attend_kernel = library.load("attention.attend", dtype_name)
        self._add_norm_kernel = library.load("pointwise.add_norm", dtype_name)
        self._activate_kernel = library.load("pointwise.activate")
        if self._model_config.latent_attention:
            self._latent_attention = LatentAttentionLauncher(
                workspace, self.plan, block_tables[0], thread_pool, buffers
            )
        if self._model_config.per_layer_input_size:
            self._gate_per_layer_input_kernel = library.load("pointwise.gate_per_layer_input", dtype_name)
        if self._model_config.recurrent_shapes:
            self._recurrent = RecurrentLaunches(workspace, self.plan, thread_pool, buffers)
        if any(layer.gated_attention for layer in self._model_config.layers):
            self._drop_gates_kernel = library.load("pointwise.drop_gates")
            self._apply_gates_kernel = library.load("pointwise.apply_gates")
        if self._model_config.one_block_layers:
            self._squared_relu_kernel = library.load("pointwise.squared_relu")

    def positions(self) -> Tensor:
        return self.plan.positions[: self.plan.tokens]

    def token_ids(self) -> Tensor:
        return self._workspace.token_ids[: self.plan.tokens]

    def linear(self, x: Tensor, linear: Linear) -> LinearOutput:
        x = _float32(x)
        if isinstance(linear.matmul, PanelMatmul):
            y = linear.matmul.launch(self._thread_pool, x, self._buffers.empty)
        else:  # a `ConcatenatedMatmul`, whose projections are quantised in different ways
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
            self._activate_kernel, self._count_jobs(tokens),
            gate_up.y, out, tokens, size, self._model_config.use_gelu,
        )  # fmt: skip
        return out

    def experts(
        self, x: Tensor, logits: LinearOutput, experts: Experts, shared: LinearOutput | None, gate: LinearOutput | None
    ) -> Tensor:
        return self._experts.run(x, logits, experts, shared, gate)

    def attend(self, qkv: LinearOutput, attention: Attention) -> Tensor:
        plan = self.plan
        num_heads, num_kv_heads, head_dim = attention.shape
        key_cache, value_cache = self._kv_caches[attention.layer]
        group = self._workspace.group_of_layer[attention.layer]
        block_table = self._block_tables[group]
        qk_norm = attention.qk_norm.weight if attention.qk_norm else None
        cos_sin_cache = self._workspace.cos_sin_caches[attention.layer]
        rotary_pairs = 0 if cos_sin_cache is None else cos_sin_cache.shape[1] // 2
        queries = self._buffers.empty(plan.tokens, num_heads * head_dim)
        out = self._buffers.empty(plan.tokens, num_heads * head_dim)
        self._thread_pool.launch(
            self._rope_and_store_kernel, self._count_jobs(plan.tokens),
            _float32(qkv.y), queries, key_cache, value_cache, plan.tokens,
            plan.positions, plan.slot_mappings[group], num_heads, num_kv_heads, head_dim, attention.shares_kv,
            qk_norm, attention.value_norm, self._model_config.rms_norm_eps, cos_sin_cache, rotary_pairs,
            attention.scale, self._workspace.query_scales,
        )  # fmt: skip
        self._thread_pool.launch(
            self._attend_kernel, plan.item_count * num_kv_heads,
            queries, out, key_cache, value_cache, plan.tokens,
            plan.items, block_table, block_table.stride(0), num_heads, num_kv_heads, head_dim,
            attention.sliding_window, attention.softcap, attention.sinks,
        )  # fmt: skip
        return out

    def attend_latent(
        self, queries: LinearOutput, latents: Tensor, rope_keys: LinearOutput, attention: LatentAttention
    ) -> Tensor:
        return self._latent_attention.attend(queries.y, latents, rope_keys.y, attention)

    def drop_gates(self, projected: LinearOutput, shape: AttentionShape) -> Tensor:
        tokens = len(projected.y)
        qkv = self._buffers.empty(tokens, shape.qkv_size)
        self._thread_pool.launch(self._drop_gates_kernel, self._count_jobs(tokens), projected.y, qkv, tokens, *shape)
        return qkv

    def apply_gates(self, projected: LinearOutput, attended: Tensor, shape: AttentionShape) -> Tensor:
        tokens = len(attended)
        jobs = self._count_jobs(tokens)
        self._thread_pool.launch(self._apply_gates_kernel, jobs, projected.y, attended, tokens, *shape)
        return attended

    def recur(self, qkv: LinearOutput, gates: LinearOutput, recurrence: Recurrence) -> Tensor:
        return self._recurrent.recur(qkv.y, gates.y, recurrence, token_jobs=self._count_jobs(len(qkv.y)))

    def squared_relu(self, up: LinearOutput) -> Tensor:
        tokens, size = up.y.shape
        self._thread_pool.launch(self._squared_relu_kernel, self._count_jobs(tokens), up.y, tokens, size)
        return up.y

    def add_norm(self, residual: Tensor, branch: LinearOutput | None, norm: Norm) -> Tensor:
        tokens, size = residual.shape
        out = self._buffers.empty(tokens, size)
        self._thread_pool.launch(
            self._add_norm_kernel, self._count_jobs(tokens),
            residual, branch.y if branch else None, out, tokens, size,
            norm.input_scale, norm.weight, self._model_config.rms_norm_eps,
        )  # fmt: skip
        return out

    def add(self, residual: Tensor, branch: LinearOutput) -> None:
        tokens, size = residual.shape
        self._thread_pool.launch(
            self._add_norm_kernel, self._count_jobs(tokens), residual, branch.y, None, tokens, size, None, None, 0
        )

    def gate_per_layer_input(self, gate: LinearOutput, projected: Tensor, table: Tensor, token_ids: Tensor) -> Tensor:
        tokens, size = projected.shape
        out = self._buffers.empty(tokens, size)
        self._thread_pool.launch(
            self._gate_per_layer_input_kernel, self._count_jobs(tokens),
            gate.y, projected, table, token_ids, out, tokens, size, self._model_config.use_gelu,
        )  # fmt: skip
        return out

    def apply_affine(self, projected: LinearOutput, affine_id: int, weight: Tensor | None) -> Tensor:
        tokens, size = projected.y.shape
        self._thread_pool.launch(
            self._affine_kernel, self._count_jobs(tokens),
            projected.y, tokens, size, weight, affine_id, self.plan.lora_slots,
            *self._pool_arguments, self._workspace.pool.affine_table, self._model_config.num_affines,
        )  # fmt: skip
        return projected.y

    def _add_lora(self, x: Tensor, y: Tensor, linear: Linear) -> None:
        """SGMV shrink and expand: y += x @ A.T @ B.T, each token with its own adapter. No delta is left over."""
        plan = self.plan
        projections = len(linear.output_sizes)
        output_sizes = (*linear.output_sizes, 0, 0)[:3]  # a projection that the layer lacks has no outputs
        # Where spans are plenty, one job takes all of a span's projections, which follow each other in the pool.
        has_many_spans = plan.span_count >= MANY_SPANS_PER_THREAD * self._thread_pool.size
        jobs_per_span = 1 if has_many_spans else projections
        self._thread_pool.launch(
            self._lora_kernel, plan.span_count * jobs_per_span,
            x, y, x.shape[1], *output_sizes, linear.first_module, projections, plan.spans, jobs_per_span,
            *self._pool_arguments, self._workspace.pool.module_table, self._model_config.num_modules,
        )  # fmt: skip

    def _count_jobs(self, tokens: int) -> int:
        """A job for each thread if there are enough tokens, and more if a job would otherwise exceed JOB_TOKENS."""
        return max(min(tokens, self._thread_pool.size), math.ceil(tokens / JOB_TOKENS))


def _float32(x: Tensor) -> Tensor:
    """Converts a Transformers class's activations, which have the model's dtype. The fused decoder's need nothing."""
    return x if x.dtype == torch.float32 else x.float()
