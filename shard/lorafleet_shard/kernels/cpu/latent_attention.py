"""Launches the CPU's kernels for latent attention, which are in `source.latent_attention`."""

import math

from torch import Tensor

from lorafleet_shard.kernels import LatentAttention
from lorafleet_shard.kernels.cpu import library
from lorafleet_shard.kernels.cpu.buffers import ActivationBuffers
from lorafleet_shard.kernels.cpu.plan import Plan
from lorafleet_shard.kernels.cpu.thread_pool import ThreadPool
from lorafleet_shard.kernels.workspace import Workspace

FOLD_TOKENS = 48  # the most tokens in one job of `fold`, whose outputs should stay in a core's own cache


class LatentAttentionLauncher:
    """The part of `CpuKernels` that only a model with latent attention has. Such a model has one KV cache group."""

    def __init__(
        self, workspace: Workspace, plan: Plan, block_table: Tensor, thread_pool: ThreadPool, buffers: ActivationBuffers
    ) -> None:
        self._workspace = workspace
        self._plan = plan
        self._block_table = block_table
        self._thread_pool = thread_pool
        self._buffers = buffers
        pool = workspace.pool
        page_shift = pool.layout.page_tiles.bit_length() - 1
        self._pool_arguments = (pool.pages, pool.page_table, pool.page_table.stride(0), page_shift, pool.layout.width)
        self._module_arguments = (pool.module_table, workspace.model_config.num_modules)
        self._affine_arguments = (pool.affine_table, workspace.model_config.num_affines)
        dtype_name = workspace.device.dtype_name
        self._rope_and_store_kernel = library.load("latent_attention.rope_and_store", dtype_name)
        self._fold_kernel = library.load("latent_attention.fold", dtype_name)
        self._fold_lora_kernel = library.load("latent_attention.fold_lora", dtype_name)
        self._attend_kernel = library.load("latent_attention.attend", dtype_name)

    def attend(self, queries: Tensor, latents: Tensor, rope_keys: Tensor, attention: LatentAttention) -> Tensor:
        plan = self._plan
        heads, key_size, value_size, latent_size, rope_size = attention.sizes
        cache = self._workspace.kv_caches[attention.layer]
        contents = self._buffers.empty(plan.tokens, heads * key_size)
        folded = self._buffers.empty(plan.tokens, heads * (latent_size + rope_size))
        attended = self._buffers.empty(plan.tokens, heads * latent_size)
        out = self._buffers.empty(plan.tokens, heads * value_size)
        self._thread_pool.launch(
            self._rope_and_store_kernel, min(plan.tokens, self._thread_pool.size),
            queries, latents, rope_keys, contents, folded, cache, plan.tokens, plan.positions, plan.slot_mappings[0],
            self._workspace.cos_sin_caches[attention.layer], attention.rope_interleave, *attention.sizes,
            attention.scale, attention.module, plan.lora_slots, *self._pool_arguments, *self._affine_arguments,
        )  # fmt: skip
        self._fold(contents, folded, attention, for_values=False)
        # An item's heads all read the same keys, so they are parted only where threads would be left idle.
        jobs_per_item = min(heads, math.ceil(self._thread_pool.size / plan.item_count))
        self._thread_pool.launch(
            self._attend_kernel, plan.item_count * jobs_per_item,
            folded, attended, cache, plan.items, jobs_per_item, self._block_table, self._block_table.stride(0),
            heads, latent_size, rope_size,
        )  # fmt: skip
        self._fold(attended, out, attention, for_values=True)
        return out

    def _fold(self, x: Tensor, y: Tensor, attention: LatentAttention, *, for_values: bool) -> None:
        """Multiplies each head of x by its key rows of kv_b_proj, or by its value rows, with each token's own LoRA."""
        plan = self._plan
        weight = attention.value_weight if for_values else attention.key_weight
        heads, inputs, outputs = weight.shape
        self._thread_pool.launch(
            self._fold_kernel, heads * math.ceil(plan.tokens / FOLD_TOKENS),
            x, y, plan.tokens, heads, inputs, outputs, y.shape[1] // heads, weight,
        )  # fmt: skip
        if plan.span_count:
            self._thread_pool.launch(
                self._fold_lora_kernel, heads * plan.span_count,
                x, y, for_values, *attention.sizes, attention.module, plan.spans,
                *self._pool_arguments, *self._module_arguments, *self._affine_arguments,
            )  # fmt: skip
