"""Launches the kernels that apply any mix of adapters to the embedding (one kernel) and to the head (up to three)."""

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

LORA_ROWS = 16
SAVED_ROWS = 32  # a saved head is as large as the base's, so more tokens share each read of it
SAVED_TILE = 64
VOCAB_TILE = 128
HEAD_WARPS = 8  # with 4, the addresses of a tile of logits spill on some cards
COLUMNS = 64  # the narrowest line of the pool, on which every tensor starts


class Span(NamedTuple):
    """Consecutive tokens of one adapter, with its changes to one table. The kernels read the fields in this order."""

    first_token: int = 0
    tokens: int = 0
    slot: int = 0
    vocab: int = 0
    replaced_rows: int = 0
    padded_rank: int = 0
    # Each tensor's first element in the adapter:
    ids: int = -1
    rows: int = -1
    tall: int = -1
    wide: int = -1
    gain: int = -1
    shift: int = -1


class TritonEmbedAndHead:
    """The `EmbedAndHeadKernels` for a GPU."""

    def __init__(self, pool: LoRAPool, hidden: int, device: Device) -> None:
        self._pool = pool
        self._hidden = hidden
        self._device = device
        self._compile()

    def adapt_embeddings(self, x: Tensor, tokens: Tensor, lora_slots: Ints) -> None:
        if spans := self._spans(lora_slots, "embed_tokens"):
            self._embed(x, tokens, spans)

    def adapt_logits(self, logits: Tensor, hidden: Tensor, lora_slots: Ints) -> None:
        spans = self._spans(lora_slots, "lm_head")
        hidden = hidden.contiguous()
        if replacing := [span for span in spans if span.replaced_rows]:
            self._replace(logits, hidden, replacing)
        if adding := [span for span in spans if span.padded_rank or span.gain >= 0 or span.shift >= 0]:
            self._add(logits, hidden, adding)

    def _compile(self) -> None:
        """Launches each kernel on a span of no tokens, so that none compiles when the first such adapter arrives."""
        x = self._device.zeros(1, self._hidden)
        self._embed(x, self._device.zeros(1, dtype=torch.int64), [Span()])
        self._replace(x, x, [Span()])
        self._add(x, x, [Span()])

    def _embed(self, x: Tensor, tokens: Tensor, spans: list[Span]) -> None:
        work = self._upload(spans, LORA_ROWS)
        embed_and_head.embed_adapted[len(work), triton.cdiv(self._hidden, COLUMNS)](
            x, tokens, work, *self._tables, HIDDEN=self._hidden, ROWS=LORA_ROWS, COLUMNS=COLUMNS, PAGE=self._page
        )

    def _replace(self, logits: Tensor, hidden: Tensor, spans: list[Span]) -> None:
        work = self._upload(spans, SAVED_ROWS)
        tiles = _tiles(max(span.replaced_rows for span in spans), SAVED_TILE)
        embed_and_head.head_replace[len(work), tiles](
            logits, logits.shape[1], hidden, work, *self._tables,
            HIDDEN=self._hidden, ROWS=SAVED_ROWS, TILE=SAVED_TILE, COLUMNS=COLUMNS, PAGE=self._page,
            num_warps=HEAD_WARPS,
        )  # fmt: skip

    def _add(self, logits: Tensor, hidden: Tensor, spans: list[Span]) -> None:
        work = self._upload(spans, LORA_ROWS)
        low = hidden.new_empty(len(hidden), MAX_RANK)
        rank_blocks = _tiles(max(span.padded_rank for span in spans), embed_and_head.RANK.value)
        embed_and_head.head_shrink[len(work), rank_blocks](
            low, hidden, work, *self._tables,
            HIDDEN=self._hidden, ROWS=LORA_ROWS, COLUMNS=COLUMNS, PAGE=self._page, MAX_RANK=MAX_RANK,
        )  # fmt: skip
        embed_and_head.head_expand[len(work), _tiles(max(span.vocab for span in spans), VOCAB_TILE)](
            logits, logits.shape[1], low, work, *self._tables,
            ROWS=LORA_ROWS, TILE=VOCAB_TILE, PAGE=self._page, MAX_RANK=MAX_RANK, num_warps=HEAD_WARPS,
        )  # fmt: skip

    @property
    def _tables(self) -> tuple[Tensor, Tensor, int]:
        return self._pool.pages, self._pool.page_table, self._pool.page_table.shape[1]

    @property
    def _page(self) -> int:
        return self._pool.layout.page_elements

    def _spans(self, lora_slots: Ints, end: str) -> list[Span]:
        """One for each run of tokens whose adapter changes this end."""
        spans = []
        for first, count in np.stack(find_runs(lora_slots), 1).tolist():
            slot = int(lora_slots[first])
            header = self._pool.headers[slot]
            tensors = {
                name.removeprefix(f"{end}."): at for name, at in header.embed_and_head.items() if name.startswith(end)
            }
            if tensors:
                starts = {name: line * self._pool.layout.width for name, (line, _, _) in tensors.items()}
                heights = {name: rows for name, (_, rows, _) in tensors.items()}
                spans.append(
                    Span(
                        first_token=first,
                        tokens=count,
                        slot=slot,
                        vocab=header.vocab_size,
                        replaced_rows=heights.get("rows", 0),
                        padded_rank=heights.get("wide", 0),
                        **starts,
                    )
                )
        return spans

    def _upload(self, spans: list[Span], most: int) -> Tensor:
        """(pieces, fields), with each span cut into pieces of at most so many tokens."""
        pieces = [
            span._replace(first_token=span.first_token + piece * most, tokens=min(most, span.tokens - piece * most))
            for span in spans
            for piece in range(_tiles(span.tokens, most))
        ]
        return self._device.upload(np.array(pieces, np.int64))


def _tiles(size: int, tile: int) -> int:
    """At least one, since a grid cannot be empty."""
    return max(1, -(-size // tile))
