"""Launches the kernels that apply any mix of adapters to the embedding (one kernel) and to the LM head (up to three).

They run outside the CUDA graphs, and only in steps in which some adapter changes that table. `embed_and_head` describes
the tensors that an adapter may hold.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from lorafleet_proto import MAX_RANK
from lorafleet_shard.kernels.triton import embed_and_head
from lorafleet_shard.lora.pool import LoRAPool
from lorafleet_shard.platform.device import Device
from lorafleet_shard.segments import Ints, find_runs

SPAN_TOKENS = 16  # the most tokens that one program takes
# The same for `head_replace`. A fully trained head is as large as the base model's, so more tokens share each read.
REPLACE_SPAN_TOKENS = 32
REPLACE_TILE = 64  # the replaced rows that one program of `head_replace` takes
VOCAB_TILE = 128  # the token ids that one program of `head_expand` takes
HEAD_WARPS = 8  # with 4, the addresses of a tile of logits spill from the registers on some GPUs
# The columns of the hidden dimension in a tile. This is the smallest `LoRALayout.width`, and every tensor in the pool
# starts at a multiple of that width.
COLUMNS = 64
ABSENT = -1


class Span(NamedTuple):
    """Consecutive tokens of one adapter, with its changes to one table. The kernels read the fields in this order."""

    first_token: int = 0
    num_tokens: int = 0
    lora_slot: int = 0
    vocab_size: int = 0
    replaced_rows: int = 0
    padded_rank: int = 0  # 0 if it has no LoRA on this table
    # The offset of each tensor's first element in the adapter:
    ids: int = ABSENT
    rows: int = ABSENT
    tall: int = ABSENT
    wide: int = ABSENT
    gain: int = ABSENT
    shift: int = ABSENT


class TritonEmbedAndHead:
    """The `EmbedAndHeadKernels` for a GPU. The number of launches does not grow with the number of adapters."""

    def __init__(self, pool: LoRAPool, hidden_size: int, device: Device) -> None:
        self._pool = pool
        self._hidden_size = hidden_size
        self._device = device
        self._pool_arguments = (pool.pages, pool.page_table, pool.page_table.shape[1])
        self._page_elements = pool.layout.page_elements
        self._compile()

    def adapt_embeddings(self, x: Tensor, tokens: Tensor, lora_slots: Ints) -> None:
        if spans := self._find_spans(lora_slots, "embed_tokens"):
            self._embed(x, tokens, spans)

    def adapt_logits(self, logits: Tensor, hidden: Tensor, lora_slots: Ints) -> None:
        spans = self._find_spans(lora_slots, "lm_head")
        hidden = hidden.contiguous()
        if replacing := [span for span in spans if span.replaced_rows]:
            self._replace_rows(logits, hidden, replacing)
        if adding := [span for span in spans if span.padded_rank or span.gain != ABSENT or span.shift != ABSENT]:
            self._add_lora_and_affine(logits, hidden, adding)

    def _compile(self) -> None:
        """Launches each kernel on a span of no tokens, so that none compiles when the first such adapter arrives."""
        x = self._device.zeros(1, self._hidden_size)
        self._embed(x, self._device.zeros(1, dtype=torch.int64), [Span()])
        self._replace_rows(x, x, [Span()])
        self._add_lora_and_affine(x, x, [Span()])

    def _embed(self, x: Tensor, tokens: Tensor, spans: list[Span]) -> None:
        work = self._upload(spans, SPAN_TOKENS)
        embed_and_head.embed_adapted[len(work), triton.cdiv(self._hidden_size, COLUMNS)](
            x, tokens, work, *self._pool_arguments,
            HIDDEN=self._hidden_size, ROWS=SPAN_TOKENS, COLUMNS=COLUMNS, PAGE=self._page_elements,
        )  # fmt: skip

    def _replace_rows(self, logits: Tensor, hidden: Tensor, spans: list[Span]) -> None:
        """Overwrites the logits of the tokens for which an adapter has rows of its own in the head."""
        work = self._upload(spans, REPLACE_SPAN_TOKENS)
        row_tiles = _count_tiles(max(span.replaced_rows for span in spans), REPLACE_TILE)
        embed_and_head.head_replace[len(work), row_tiles](
            logits, logits.shape[1], hidden, work, *self._pool_arguments,
            HIDDEN=self._hidden_size, ROWS=REPLACE_SPAN_TOKENS, TILE=REPLACE_TILE, COLUMNS=COLUMNS,
            PAGE=self._page_elements, num_warps=HEAD_WARPS,
        )  # fmt: skip

    def _add_lora_and_affine(self, logits: Tensor, hidden: Tensor, spans: list[Span]) -> None:
        """SGMV shrink and expand for the head's LoRA. The expand also applies the gain and the shift."""
        work = self._upload(spans, SPAN_TOKENS)
        low_rank = hidden.new_empty(len(hidden), MAX_RANK)
        rank_blocks = _count_tiles(max(span.padded_rank for span in spans), embed_and_head.RANK.value)
        embed_and_head.head_shrink[len(work), rank_blocks](
            low_rank, hidden, work, *self._pool_arguments,
            HIDDEN=self._hidden_size, ROWS=SPAN_TOKENS, COLUMNS=COLUMNS, PAGE=self._page_elements, MAX_RANK=MAX_RANK,
        )  # fmt: skip
        vocab_tiles = _count_tiles(max(span.vocab_size for span in spans), VOCAB_TILE)
        embed_and_head.head_expand[len(work), vocab_tiles](
            logits, logits.shape[1], low_rank, work, *self._pool_arguments,
            ROWS=SPAN_TOKENS, TILE=VOCAB_TILE, PAGE=self._page_elements, MAX_RANK=MAX_RANK, num_warps=HEAD_WARPS,
        )  # fmt: skip

    def _find_spans(self, lora_slots: Ints, table: str) -> list[Span]:
        """A span for each run of tokens whose adapter changes this table, which is "embed_tokens" or "lm_head"."""
        spans = []
        for first_token, num_tokens in np.stack(find_runs(lora_slots), 1).tolist():
            lora_slot = int(lora_slots[first_token])
            header = self._pool.headers[lora_slot]
            offsets = {}
            num_rows = {}
            for full_name, (first_line, rows, _) in header.embed_and_head.items():
                if full_name.startswith(table):
                    name = full_name.removeprefix(f"{table}.")
                    offsets[name] = first_line * self._pool.layout.width
                    num_rows[name] = rows
            if offsets:
                span = Span(
                    first_token=first_token,
                    num_tokens=num_tokens,
                    lora_slot=lora_slot,
                    vocab_size=header.vocab_size,
                    replaced_rows=num_rows.get("rows", 0),
                    padded_rank=num_rows.get("wide", 0),
                    **offsets,
                )
                spans.append(span)
        return spans

    def _upload(self, spans: list[Span], max_tokens: int) -> Tensor:
        """A kernel's work list as (pieces, fields of a span), with the spans cut into pieces of up to `max_tokens`."""
        pieces = []
        for span in spans:
            for piece in range(_count_tiles(span.num_tokens, max_tokens)):
                offset = piece * max_tokens
                num_tokens = min(max_tokens, span.num_tokens - offset)
                pieces.append(span._replace(first_token=span.first_token + offset, num_tokens=num_tokens))
        return self._device.upload(np.array(pieces, np.int64))


def _count_tiles(size: int, tile: int) -> int:
    """How many tiles cover `size`, but at least one, since a grid cannot be empty."""
    return max(1, math.ceil(size / tile))
