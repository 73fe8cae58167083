"""Turns each operation of a forward pass into launches of Triton kernels.

Grids and arguments follow from the plan's size, never from its contents, so that a CUDA graph can capture them.

LoRA is SGMV's shrink (x @ A.T) and then its expand (times B.T), which are launched in one of two ways:

- Overlapped, in small graphs. They run on a second stream during the base matmul, and write a separate delta, which the
  next kernel adds as it reads.
- In line, in large graphs and in eager steps. They run on the main stream, and expand adds to the base matmul's output.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from lorafleet_proto import MAX_RANK
from lorafleet_shard.config.layer import AttentionShape
from lorafleet_shard.config.scratch.triton import SHRINK_SPLITS
from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels import Attention, Experts, LatentAttention, Linear, LinearOutput, Norm, Recurrence
from lorafleet_shard.kernels.triton import gated_attention, lora, pointwise, recurrent_launches
from lorafleet_shard.kernels.triton.attention import TAIL, attend, merge
from lorafleet_shard.kernels.triton.expert_launches import TritonExperts
from lorafleet_shard.kernels.triton.latent_attention_launches import LatentAttentionLauncher
from lorafleet_shard.kernels.triton.plan import Plan
from lorafleet_shard.kernels.workspace import Workspace

ROPE_HEADS = 8  # the heads that one program of `rope_and_store` takes
POINTWISE_COLUMNS = 1024  # the most columns that one program of an element-wise kernel takes
MIN_DOT_SIZE = 16  # the shortest side of a tile that `tl.dot` takes
# The ranks that an in-line `shrink` computes in one pass over the activations, since reading those is its main cost.
IN_LINE_PASS_RANKS = 64


class TritonKernels:
    """The `Kernels` for a GPU, bound to a `Plan`. Without `has_lora`, it launches no LoRA kernels at all."""

    def __init__(
        self,
        workspace: Workspace,
        block_tables: list[Tensor],
        lora_stream: torch.cuda.Stream | None,
        plan: Plan,
        *,
        has_lora: bool,
    ) -> None:
        """There is a block table for each KV cache group. `lora_stream` is None under Triton's interpreter."""
        self._workspace = workspace
        self._model_config = workspace.model_config
        self._block_tables = block_tables
        self._lora_stream = lora_stream
        self._plan = plan
        self._has_lora = has_lora
        pool = workspace.pool
        self._column_tiles = pool.layout.columns  # from a number of columns to the pool's tiles that cover them
        # The arguments by which a LoRA kernel finds each span's weights.
        self._pool_arguments = (plan.spans, pool.pages, pool.page_table, pool.module_table, pool.page_table.stride(0))

    def positions(self) -> Tensor:
        return self._plan.positions

    def token_ids(self) -> Tensor:
        return self._workspace.token_ids[: self._plan.tokens]

    def linear(self, x: Tensor, linear: Linear) -> LinearOutput:
        if not self._has_lora:
            return LinearOutput(linear.matmul(x))
        if not self._plan.overlap:
            low_rank = self._shrink_in_line(x, linear)
            y = linear.matmul(x)
            self._expand(y, low_rank, linear, add=True)
            return LinearOutput(y)

        # The LoRA stream forks from the main one, and joins it again after the base matmul. Both tensors are allocated
        # on the main stream and outlive the join, so the caching allocator cannot reuse them early.
        low_rank = self._empty_low_rank(x, max_splits=SHRINK_SPLITS)
        delta = x.new_empty(len(x), sum(linear.output_sizes))
        if self._lora_stream is not None:
            self._lora_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._lora_stream):
            self._shrink(x, low_rank, linear, pass_ranks=lora.RANK.value)
            self._expand(delta, low_rank, linear, add=False)
        y = linear.matmul(x)
        if self._lora_stream is not None:
            torch.cuda.current_stream().wait_stream(self._lora_stream)
        return LinearOutput(y, delta)

    def gated_linear(self, x: Tensor, gate_up: Linear) -> Tensor:
        if not self._has_lora or self._plan.overlap:
            return self.activate(self.linear(x, gate_up))
        # In line, expand is fused with the activation.
        size = gate_up.output_sizes[0]
        low_rank = self._shrink_in_line(x, gate_up)
        out = x.new_empty(len(x), size)
        lora.expand_activate[self._column_tiles(size), self._plan.lanes](
            gate_up.matmul(x), out, low_rank, gate_up.first_module, *self._pool_arguments,
            N=size, GELU=self._model_config.use_gelu, SPLIT=1, **self._lora_options(), num_warps=8,
        )  # fmt: skip
        return out

    def activate(self, gate_up: LinearOutput) -> Tensor:
        tokens = len(gate_up.y)
        size = gate_up.y.shape[1] // 2
        out = gate_up.y.new_empty(tokens, size)
        tile = min(POINTWISE_COLUMNS, triton.next_power_of_2(size))
        pointwise.activate[tokens, triton.cdiv(size, tile)](
            gate_up.y, gate_up.delta, out, N=size, TILE=tile, GELU=self._model_config.use_gelu
        )
        return out

    def apply_affine(self, projected: LinearOutput, affine_id: int, weight: Tensor | None) -> Tensor:
        pool = self._workspace.pool
        layout = pool.layout
        tokens, size = projected.y.shape
        # The pool holds a gain or a shift in lines of `layout.width` elements; see `PackedHeader`.
        lines_per_program = POINTWISE_COLUMNS // layout.width
        pointwise.adjust[tokens, triton.cdiv(layout.columns(size), lines_per_program)](
            projected.y, projected.delta, weight, affine_id, self._plan.lora_slots,
            pool.affine_table, pool.pages, pool.page_table, pool.page_table.stride(0),
            N=size, AFFINES=self._model_config.num_affines,
            LINES=lines_per_program, WIDTH=layout.width, PAGE_LINES=layout.page_tiles * layout.rank,
        )  # fmt: skip
        return projected.y

    def experts(
        self, x: Tensor, logits: LinearOutput, experts: Experts, shared: LinearOutput | None, gate: LinearOutput | None
    ) -> Tensor:
        return TritonExperts(self._workspace, self._plan, has_lora=self._has_lora).run(x, logits, experts, shared, gate)

    def attend(self, qkv: LinearOutput, attention: Attention) -> Tensor:
        """Up to four launches: RoPE with the cache write, prefill attention, decode attention, and their merge."""
        plan = self._plan
        num_heads, num_kv_heads, head_dim = attention.shape
        padded_head_dim = max(MIN_DOT_SIZE, triton.next_power_of_2(head_dim))
        k_cache, v_cache = self._workspace.kv_caches[attention.layer]
        group = self._workspace.group_of_layer[attention.layer]
        block_table = self._block_tables[group]
        qk_norm = attention.qk_norm.weight if attention.qk_norm else None
        cos_sin_cache = self._workspace.cos_sin_caches[attention.layer]
        rotary_dim = head_dim if cos_sin_cache is None else cos_sin_cache.shape[1]
        q = qkv.y.new_empty(plan.tokens, num_heads * head_dim)  # attention overwrites the queries with its output
        new_kv_heads = attention.projected_shape.num_kv_heads
        pointwise.rope_and_store[plan.tokens, triton.cdiv(num_heads + 2 * new_kv_heads, ROPE_HEADS)](
            qkv.y, qkv.delta, q, k_cache, v_cache, qk_norm, cos_sin_cache, self._workspace.query_scales,
            plan.positions, plan.slot_mappings[group], self._model_config.rms_norm_eps,
            HEADS=num_heads, KV_HEADS=new_kv_heads, HEAD_DIM=head_dim, PADDED_HEAD_DIM=padded_head_dim,
            TILE=ROPE_HEADS, ROTARY_PAIRS=rotary_dim // 2, VALUE_NORM=attention.value_norm,
            num_warps=max(2, padded_head_dim // 128),
        )  # fmt: skip

        work = plan.attention[attention.shape]
        partials = q.new_empty(work.plan.partials, num_heads, padded_head_dim + TAIL.value, dtype=torch.float32)
        for work_items, launch in (work.prefills, work.plan.prefill), (work.decodes, work.plan.decode):
            if launch.max_items:
                attend[num_kv_heads, launch.max_items](
                    q, k_cache, v_cache, partials, work_items,
                    block_table, block_table.stride(0), attention.scale, attention.sinks,
                    HEADS=num_heads, KV_HEADS=num_kv_heads, HEAD_DIM=head_dim, PADDED_HEAD_DIM=padded_head_dim,
                    BLOCK_SIZE=BLOCK_TOKENS, WINDOW=attention.sliding_window, SOFT_CAP=attention.softcap,
                    **launch.tile.options,
                )  # fmt: skip
        if work.plan.merge_lanes:
            merge[num_heads, work.plan.merge_lanes](
                q, partials, work.merges,
                HEADS=num_heads, HEAD_DIM=head_dim, PADDED_HEAD_DIM=padded_head_dim,
                num_warps=max(4, padded_head_dim // 32),
            )  # fmt: skip
        return q

    def attend_latent(
        self, queries: LinearOutput, latents: Tensor, rope_keys: LinearOutput, attention: LatentAttention
    ) -> Tensor:
        [block_table] = self._block_tables  # no layer of such a model has a window
        launcher = LatentAttentionLauncher(self._workspace, block_table, self._plan, attention, self._has_lora)
        return launcher.attend(queries, latents, rope_keys)

    def drop_gates(self, projected: LinearOutput, shape: AttentionShape) -> Tensor:
        qkv = projected.y.new_empty(len(projected.y), shape.qkv_size)
        gated_attention.drop_gates[_pointwise_grid(qkv)](*projected, qkv, *shape, TILE=POINTWISE_COLUMNS)
        return qkv

    def apply_gates(self, projected: LinearOutput, attended: Tensor, shape: AttentionShape) -> Tensor:
        gated_attention.apply_gates[_pointwise_grid(attended)](*projected, attended, *shape, TILE=POINTWISE_COLUMNS)
        return attended

    def recur(self, qkv: LinearOutput, gates: LinearOutput, recurrence: Recurrence) -> Tensor:
        return recurrent_launches.recur(self._workspace, self._plan, qkv, gates, recurrence)

    def squared_relu(self, up: LinearOutput) -> Tensor:
        pointwise.squared_relu[_pointwise_grid(up.y)](up.y, up.delta, N=up.y.shape[1], TILE=POINTWISE_COLUMNS)
        return up.y

    def add_norm(self, residual: Tensor, branch: LinearOutput | None, norm: Norm) -> Tensor:
        out = torch.empty_like(residual)
        self._add_norm(residual, branch, scale=norm.input_scale, weight=norm.weight, out=out)
        return out

    def add(self, residual: Tensor, branch: LinearOutput) -> None:
        self._add_norm(residual, branch, scale=None, weight=None, out=None)

    def gate_per_layer_input(self, gate: LinearOutput, projected: Tensor, table: Tensor, token_ids: Tensor) -> Tensor:
        out = torch.empty_like(projected)
        tokens, size = out.shape
        pointwise.gate_per_layer_input[(tokens,)](
            gate.y, gate.delta, projected, table, token_ids, out,
            N=size, PADDED_N=triton.next_power_of_2(size), GELU=self._model_config.use_gelu,
        )  # fmt: skip
        return out

    def _add_norm(
        self,
        residual: Tensor,
        branch: LinearOutput | None,
        *,
        scale: Tensor | None,
        weight: Tensor | None,
        out: Tensor | None,
    ) -> None:
        tokens, size = residual.shape
        padded_size = triton.next_power_of_2(size)
        y, delta = branch or (None, None)
        pointwise.add_norm[(tokens,)](
            residual, y, delta, scale, weight, out, self._model_config.rms_norm_eps,
            N=size, PADDED_N=padded_size, num_warps=8 if padded_size > 1024 else 4,
        )  # fmt: skip

    def _empty_low_rank(self, x: Tensor, max_splits: int) -> Tensor:
        """Room for the output of `shrink`: (tokens, projections, splits, MAX_RANK). A split has a tile or more of K."""
        splits = min(max_splits, self._column_tiles(x.shape[1]))
        return x.new_empty(len(x), lora.MAX_PROJECTIONS.value, splits, MAX_RANK, dtype=torch.float32)

    def _shrink(self, x: Tensor, low_rank: Tensor, linear: Linear, pass_ranks: int) -> None:
        """low_rank = x @ A.T, as a partial sum for each split that `low_rank` has room for."""
        splits = low_rank.shape[2]
        lora.shrink[len(linear.output_sizes), splits, self._plan.lanes](
            x, low_rank, linear.first_module, *self._pool_arguments,
            K=x.shape[1], PASS_RANKS=pass_ranks, **self._lora_options(),
        )  # fmt: skip

    def _shrink_in_line(self, x: Tensor, linear: Linear) -> Tensor:
        """x @ A.T as (tokens, projections, 1, MAX_RANK). If K was split to fill the GPU, the splits are summed."""
        plan = self._plan
        projections = len(linear.output_sizes)
        split_low_rank = self._empty_low_rank(x, max_splits=min(SHRINK_SPLITS, plan.shrink_splits(projections)))
        self._shrink(x, split_low_rank, linear, pass_ranks=IN_LINE_PASS_RANKS)
        splits = split_low_rank.shape[2]
        if splits == 1:
            return split_low_rank
        low_rank = self._empty_low_rank(x, max_splits=1)
        lora.sum_low[projections, plan.lanes](
            split_low_rank, low_rank, splits, linear.first_module, plan.spans, self._workspace.pool.module_table,
            ROWS=plan.span_rows, MOST_SPLITS=SHRINK_SPLITS, MODULES=self._model_config.num_modules, MAX_RANK=MAX_RANK,
        )  # fmt: skip
        return low_rank

    def _expand(self, y: Tensor, low_rank: Tensor, linear: Linear, *, add: bool) -> None:
        """y += low_rank @ B.T, or without `add`, y = low_rank @ B.T."""
        n0, n1, n2 = (*linear.output_sizes, 0, 0)[:3]  # a projection that the layer lacks has no outputs
        column_tiles = sum(map(self._column_tiles, linear.output_sizes))
        lora.expand[column_tiles, self._plan.lanes](
            y, low_rank, linear.first_module, *self._pool_arguments,
            N0=n0, N1=n1, N2=n2, ADD=add, SPLIT=low_rank.shape[2], **self._lora_options(),
        )  # fmt: skip

    def _lora_options(self) -> dict[str, Any]:
        """The compile-time arguments that `shrink`, `expand` and `expand_activate` share."""
        layout = self._workspace.pool.layout
        options = {
            "ROWS": self._plan.span_rows,
            "MODULES": self._model_config.num_modules,
            "WIDTH": layout.width,
            "PAGE_TILES": layout.page_tiles,
            "MAX_RANK": MAX_RANK,
        }
        if self._workspace.device.dtype == torch.float32:
            # Tiles of float32 are twice the size, so the usual three pipeline stages would not fit shared memory.
            options["num_stages"] = 1
        return options


def _pointwise_grid(out: Tensor) -> tuple[int, int]:
    """A program for each token and each POINTWISE_COLUMNS of its outputs."""
    return len(out), triton.cdiv(out.shape[1], POINTWISE_COLUMNS)
