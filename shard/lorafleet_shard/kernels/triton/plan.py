"""A step's work lists, in one buffer whose layout depends on the number of tokens alone, as a graph needs."""

from itertools import accumulate

import numpy as np
import torch

from lorafleet_shard.kernels import Batch, runs
from lorafleet_shard.kernels.memory import Memory
from lorafleet_shard.kernels.triton.attention_plan import AttentionPlan, cut
from lorafleet_shard.models.scratch.triton import SHRINK_SPLITS

DECODE_LANES = 32


class Plan:
    """Padding is all zeros: position 0, the reserved block, the base model, and attention items with no tokens."""

    def __init__(self, memory: Memory, tokens: int, beside: bool) -> None:
        """With `beside`, the LoRA work runs during the base product, which pays while the product waits on memory."""
        rows = min(tokens, memory.capacity.rows)
        self.tokens = tokens
        self.beside = beside
        self._device = memory.device
        self.span_rows, self.shrink_splits = (16, SHRINK_SPLITS) if beside else (32, 1)
        self.lanes = min(tokens, DECODE_LANES)
        self.attention = AttentionPlan(memory, tokens)

        spans = tokens // self.span_rows + 2 * rows + 1  # activated LoRA gives a row two adapters
        lengths = (tokens, tokens, tokens, 4 + 3 * spans, *self.attention.words)
        # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
        starts = [0, *accumulate(length + -length % 4 for length in lengths)]
        self._sections = [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]
        self._buffer = memory.device.zeros(starts[-1], dtype=torch.int32)
        self.slots, self.positions, self.places, self.spans, self.decode_work, self.prefill_work, self.merges = (
            self._buffer[section] for section in self._sections
        )

    def fill(self, batch: Batch) -> None:
        host = np.zeros(len(self._buffer), np.int32)
        slots, positions, places, spans, *attention = (host[section] for section in self._sections)
        for section, values in (slots, batch.slots), (positions, batch.positions), (places, batch.places):
            section[: len(values)] = values
        self.attention.write(batch, *attention)

        firsts, lengths = runs(slots)
        run, skipped, count = cut(lengths, self.span_rows)
        spans[0] = len(run)
        spans[4 : 4 + 3 * len(run)] = np.array([firsts[run] + skipped, count, slots[firsts[run]]]).T.ravel()
        if not self.beside:  # no graph fixes the grid
            self.lanes = len(run)
        self._device.upload(host, into=self._buffer)
