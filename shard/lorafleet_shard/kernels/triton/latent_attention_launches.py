"""Launches the Triton kernels for latent attention, which are in `latent_attention`."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels import LatentAttention, LinearOutput
from lorafleet_shard.kernels.triton import latent_attention
from lorafleet_shard.kernels.triton.attention import TAIL, merge
from lorafleet_shard.kernels.triton.attention_tiles import ALL_REGISTERS, latent_attention_tile
from lorafleet_shard.kernels.triton.plan import Plan
from lorafleet_shard.kernels.workspace import Workspace

MIN_DOT_SIZE = 16  # the shortest side of a tile that `tl.dot` takes
KEY_TILE = 32  # the rows of B that `fold_key_lora` takes at a time
FOLD_COLUMNS = 128  # the most columns that one program of `fold_key_lora` or `fold_value_lora` writes


@dataclass(frozen=True)
class LatentAttentionLauncher:
    """The part of `TritonKernels` for one layer's latent attention. All its tensors are (tokens, heads, size)."""

    workspace: Workspace
    block_table: Tensor
    plan: Plan
    attention: LatentAttention
    has_lora: bool

    def attend(self, queries: LinearOutput, latents: Tensor, rope_keys: LinearOutput) -> Tensor:
        contents, folded = self._rope_and_store(queries, latents, rope_keys)
        self._fold_keys(contents, folded)
        return self._fold_values(self._attend(folded)).flatten(1)

    def _rope_and_store(self, queries: LinearOutput, latents: Tensor, rope_keys: LinearOutput) -> tuple[Tensor, Tensor]:
        """Returns the queries' parts without RoPE, and the folded queries, which so far have only their other parts."""
        plan = self.plan
        pool = self.workspace.pool
        layer = self.attention.layer
        heads, key_size, value_size, latent_size, rope_size = self.attention.sizes
        contents = latents.new_empty(plan.tokens, heads, key_size)
        folded = latents.new_empty(plan.tokens, heads, latent_size + rope_size)
        latent_attention.rope_and_store_latents[plan.tokens, heads + 1](
            *queries, latents, *rope_keys, contents, folded, self.workspace.kv_caches[layer],
            self.workspace.cos_sin_caches[layer], plan.positions, plan.slot_mappings[0], plan.lora_slots,
            self.attention.module, pool.pages, pool.page_table, pool.affine_table, pool.page_table.stride(0),
            HEADS=heads, KEY=key_size, VALUE=value_size, LATENT=latent_size, ROPE=rope_size,
            PADDED_KEY=_padded(key_size), PADDED_LATENT=_padded(latent_size), PADDED_ROPE=_padded(rope_size),
            INTERLEAVE=self.attention.rope_interleave, AFFINES=self.workspace.model_config.num_affines,
            WIDTH=pool.layout.width, PAGE_TILES=pool.layout.page_tiles, num_warps=1,
        )  # fmt: skip
        return contents, folded

    def _fold_keys(self, contents: Tensor, folded: Tensor) -> None:
        heads, key_size, value_size, latent_size, rope_size = self.attention.sizes
        _multiply_heads(contents, self.attention.key_weight, out=folded[:, :, :latent_size])
        if self.has_lora:
            tile = min(FOLD_COLUMNS, self.workspace.pool.layout.width)
            latent_attention.fold_key_lora[heads, triton.cdiv(latent_size, tile), self.plan.lanes](
                contents, folded, *self._lora_arguments(),
                HEADS=heads, KEY=key_size, VALUE=value_size, LATENT=latent_size, ROPE=rope_size,
                TILE=tile, KEY_TILE=KEY_TILE, **self._lora_options(),
            )  # fmt: skip

    def _attend(self, folded: Tensor) -> Tensor:
        """Up to three launches: prefill attention, decode attention, and their merge."""
        heads, _, _, latent_size, rope_size = self.attention.sizes
        padded_size = _padded(latent_size)
        tile = latent_attention_tile(heads, self.workspace.device)
        work = self.plan.attention[self.attention.shape]
        attended = folded.new_empty(self.plan.tokens, heads, latent_size)
        partials = folded.new_empty(work.plan.partials, heads, padded_size + TAIL.value, dtype=torch.float32)
        for work_items, launch in (work.prefills, work.plan.prefill), (work.decodes, work.plan.decode):
            if launch.max_items:
                latent_attention.attend_latents[triton.cdiv(launch.tile_tokens * heads, tile.M), launch.max_items](
                    folded, attended, self.workspace.kv_caches[self.attention.layer], partials, work_items,
                    self.block_table, self.block_table.stride(0), self.attention.scale,
                    HEADS=heads, LATENT=latent_size, ROPE=rope_size, PADDED_LATENT=padded_size,
                    PADDED_ROPE=_padded(rope_size), BLOCK_SIZE=BLOCK_TOKENS, **tile.options,
                )  # fmt: skip
        if work.plan.merge_lanes:
            merge[heads, work.plan.merge_lanes](
                attended, partials, work.merges,
                HEADS=heads, HEAD_DIM=latent_size, PADDED_HEAD_DIM=padded_size, num_warps=max(4, padded_size // 32),
            )  # fmt: skip
        return attended

    def _fold_values(self, attended: Tensor) -> Tensor:
        heads, key_size, value_size, latent_size, _ = self.attention.sizes
        out = attended.new_empty(self.plan.tokens, heads, value_size)
        _multiply_heads(attended, self.attention.value_weight, out=out)
        if self.has_lora:
            tile = min(FOLD_COLUMNS, _padded(value_size))
            latent_attention.fold_value_lora[heads, triton.cdiv(value_size, tile), self.plan.lanes](
                attended, out, *self._lora_arguments(), self.workspace.pool.affine_table,
                HEADS=heads, KEY=key_size, VALUE=value_size, LATENT=latent_size,
                TILE=tile, AFFINES=self.workspace.model_config.num_affines, **self._lora_options(),
            )  # fmt: skip
        return out

    def _lora_arguments(self) -> tuple[Tensor | int, ...]:
        """The arguments by which a kernel finds each span's LoRA on kv_b_proj."""
        pool = self.workspace.pool
        tables = pool.page_table, pool.module_table, pool.page_table.stride(0)
        return self.attention.module, self.plan.spans, pool.pages, *tables

    def _lora_options(self) -> dict[str, int]:
        layout = self.workspace.pool.layout
        options = {
            "ROWS": self.plan.span_rows,
            "MODULES": self.workspace.model_config.num_modules,
            "WIDTH": layout.width,
            "PAGE_TILES": layout.page_tiles,
            "num_warps": 8,
            "num_stages": 1,  # their loops are too short for a pipeline
        }
        if self.workspace.device.architecture.startswith("sm_"):
            options["maxnreg"] = ALL_REGISTERS
        return options


def _multiply_heads(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """out[token, head] = x[token, head] @ weight[head]. A batched GEMM takes these strides without a copy."""
    torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))


def _padded(size: int) -> int:
    return max(MIN_DOT_SIZE, int(triton.next_power_of_2(size)))
