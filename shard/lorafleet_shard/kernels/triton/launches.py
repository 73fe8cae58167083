"""One forward pass as kernel launches. Grids and arguments follow from the plan's size, never from its contents."""

from typing import Any

import torch
import triton
from torch import Tensor

from lorafleet_proto import MAX_RANK
from lorafleet_shard.config.scratch.triton import SHRINK_SPLITS
from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels import Attention, Linear, LinearOutput, Norm
from lorafleet_shard.kernels.triton import lora, pointwise
from lorafleet_shard.kernels.triton.attention import TAIL, attend, merge
from lorafleet_shard.kernels.triton.plan import Plan
from lorafleet_shard.kernels.workspace import Workspace

ROPE_HEADS = 8
IN_LINE_RANKS = 64  # that `shrink` takes in one pass, where reading the activations is its main cost


class TritonKernels:
    """The `Kernels` for a GPU, bound to a `Plan`. Without `has_lora`, it launches no LoRA kernels at all."""

    def __init__(
        self,
        workspace: Workspace,
        block_table: Tensor,
        lora_stream: torch.cuda.Stream | None,
        plan: Plan,
        has_lora: bool,
    ) -> None:
        self._workspace = workspace
        self._model_config = workspace.model_config
        self._block_table = block_table
        self._lora_stream = lora_stream
        self._plan = plan
        self._has_lora = has_lora
        pool = workspace.pool
        self._columns = pool.layout.columns
        self._pool = (plan.spans, pool.pages, pool.page_table, pool.module_table, pool.page_table.stride(0))

    def positions(self) -> Tensor:
        return self._plan.positions

    def linear(self, x: Tensor, linear: Linear) -> LinearOutput:
        if not self._has_lora:
            return LinearOutput(linear.matmul(x))
        if not self._plan.overlap:
            low = self._shrink_in_line(x, linear)
            y = linear.matmul(x)
            self._expand(y, low, linear, add=True)
            return LinearOutput(y)
        # Both tensors belong to the main stream, and outlive the join, so the allocator cannot reuse them early.
        low = self._low(x, SHRINK_SPLITS)
        delta = x.new_empty(len(x), sum(linear.output_sizes))
        if self._lora_stream is not None:
            self._lora_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._lora_stream):
            self._shrink(x, low, linear, ranks=lora.RANK.value)
            self._expand(delta, low, linear, add=False)
        y = linear.matmul(x)
        if self._lora_stream is not None:
            torch.cuda.current_stream().wait_stream(self._lora_stream)
        return LinearOutput(y, delta)

    def gated_linear(self, x: Tensor, gate_up: Linear) -> Tensor:
        if not self._has_lora or self._plan.overlap:
            return self.activate(self.linear(x, gate_up))
        size = gate_up.output_sizes[0]
        low = self._shrink_in_line(x, gate_up)
        out = x.new_empty(len(x), size)
        lora.expand_activate[self._columns(size), self._plan.lanes](
            gate_up.matmul(x), out, low, gate_up.first_module, *self._pool, size, self._model_config.use_gelu,
            SPLIT=1, **self._sizes(), num_warps=8,
        )  # fmt: skip
        return out

    def activate(self, gate_up: LinearOutput) -> Tensor:
        tokens = len(gate_up.y)
        size = gate_up.y.shape[1] // 2
        out = gate_up.y.new_empty(tokens, size)
        tile = min(1024, triton.next_power_of_2(size))
        pointwise.activate[tokens, triton.cdiv(size, tile)](*gate_up, out, size, tile, self._model_config.use_gelu)
        return out

    def apply_affine(self, projected: LinearOutput, affine_id: int, weight: Tensor | None) -> Tensor:
        pool = self._workspace.pool
        (tokens, size) = projected.y.shape
        layout = pool.layout
        lines = 1024 // pool.layout.width
        pointwise.adjust[tokens, triton.cdiv(layout.columns(size), lines)](
            *projected, weight, affine_id, self._plan.lora_slots, pool.affine_table,
            pool.pages, pool.page_table, pool.page_table.stride(0),
            size, self._model_config.num_affines, lines, layout.width, layout.page_tiles * layout.rank,
        )  # fmt: skip
        return projected.y

    def attend(self, qkv: LinearOutput, attention: Attention) -> Tensor:
        plan = self._plan
        num_heads, num_kv_heads, head_dim = attention.shape
        padded_dim = max(16, triton.next_power_of_2(head_dim))
        keys, values = self._workspace.kv_caches[attention.layer]
        qk_norm = attention.qk_norm.weight if attention.qk_norm else None
        cos_sin_cache = self._workspace.cos_sin_caches[attention.layer]
        rotary_pairs = (head_dim if cos_sin_cache is None else cos_sin_cache.shape[1]) // 2
        q = qkv.y.new_empty(plan.tokens, num_heads * head_dim)  # attention overwrites the queries with its output
        pointwise.rope_and_store[plan.tokens, triton.cdiv(num_heads + 2 * num_kv_heads, ROPE_HEADS)](
            *qkv, q, keys, values, qk_norm, cos_sin_cache, plan.positions, plan.slot_mapping,
            self._model_config.rms_norm_eps, num_heads, num_kv_heads, head_dim, padded_dim, ROPE_HEADS, rotary_pairs,
            num_warps=2,
        )  # fmt: skip
        bounds, decodes, prefills, merges = plan.attention[attention.shape]
        partial = q.new_empty(bounds.partials, num_heads, padded_dim + TAIL.value, dtype=torch.float32)
        for work, launch in (prefills, bounds.prefill), (decodes, bounds.decode):
            if launch.items:
                attend[num_kv_heads, launch.items](
                    q, keys, values, partial, work, self._block_table, self._block_table.stride(0), attention.scale,
                    num_heads, num_kv_heads, head_dim, padded_dim, BLOCK_TOKENS, attention.sliding_window,
                    SOFT_CAP=attention.softcap, **launch.tile.options,
                )  # fmt: skip
        if bounds.merge_lanes:
            merge[num_heads, bounds.merge_lanes](
                q, partial, merges, num_heads, head_dim, padded_dim, num_warps=max(4, padded_dim // 32)
            )
        return q

    def add_norm(self, residual: Tensor, branch: LinearOutput | None, norm: Norm) -> Tensor:
        out = torch.empty_like(residual)
        size = len(norm.weight)
        wide = triton.next_power_of_2(size)
        pointwise.add_norm[(len(out),)](
            residual, *(branch or (None, None)), norm.weight, out, self._model_config.rms_norm_eps, size, wide,
            num_warps=8 if wide > 1024 else 4,
        )  # fmt: skip
        return out

    def _low(self, x: Tensor, most_splits: int) -> Tensor:
        splits = min(most_splits, self._columns(x.shape[1]))
        return x.new_empty(len(x), 3, splits, MAX_RANK, dtype=torch.float32)

    def _shrink(self, x: Tensor, low: Tensor, linear: Linear, ranks: int) -> None:
        lora.shrink[len(linear.output_sizes), low.shape[2], self._plan.lanes](
            x, low, linear.first_module, *self._pool, x.shape[1], ranks, **self._sizes()
        )

    def _shrink_in_line(self, x: Tensor, linear: Linear) -> Tensor:
        """`low`, with one split."""
        plan = self._plan
        parts = len(linear.output_sizes)
        split_low = self._low(x, min(SHRINK_SPLITS, plan.shrink_splits(parts)))
        self._shrink(x, split_low, linear, ranks=IN_LINE_RANKS)
        splits = split_low.shape[2]
        if splits == 1:
            return split_low
        low = self._low(x, 1)
        lora.sum_low[parts, plan.lanes](
            split_low, low, splits, linear.first_module, plan.spans, self._workspace.pool.module_table,
            ROWS=plan.span_rows, MOST_SPLITS=SHRINK_SPLITS, MODULES=self._model_config.num_modules, MAX_RANK=MAX_RANK,
        )  # fmt: skip
        return low

    def _expand(self, y: Tensor, low: Tensor, linear: Linear, add: bool) -> None:
        three_outputs = (*linear.output_sizes, 0, 0)[:3]
        lora.expand[sum(map(self._columns, linear.output_sizes)), self._plan.lanes](
            y, low, linear.first_module, *self._pool, *three_outputs, add, SPLIT=low.shape[2], **self._sizes()
        )

    def _sizes(self) -> dict[str, Any]:
        layout = self._workspace.pool.layout
        return {
            "ROWS": self._plan.span_rows,
            "MODULES": self._model_config.num_modules,
            "WIDTH": layout.width,
            "PAGE_TILES": layout.page_tiles,
            "MAX_RANK": MAX_RANK,
            # Tiles of float32 are twice the size, and would not fit shared memory three deep.
            **({"num_stages": 1} if self._workspace.device.dtype == torch.float32 else {}),
        }
