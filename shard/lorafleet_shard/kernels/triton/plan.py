"""A step's work lists, in one buffer whose layout depends on the number of tokens alone, as a graph needs."""

import math
from itertools import accumulate

import numpy as np
import torch

from lorafleet_shard.config.scratch.triton import IN_LINE_SPAN_ROWS, SHRINK_PROGRAMS
from lorafleet_shard.kernels import BatchMetadata
from lorafleet_shard.kernels.triton.attention_plan import AttentionPlan
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.segments import find_runs, split_segments

DECODE_LANES = 32
OVERLAP_SPAN_ROWS = 16


class Plan:
    """Padding is all zeros: position 0, the reserved block, the base model, and attention items with no tokens."""

    def __init__(self, workspace: Workspace, tokens: int, overlap: bool, prefills: bool = True) -> None:
        """With `overlap`, the LoRA work runs during the base product, which pays while the product waits on memory.

        Without `prefills`, the plan serves only steps in which every entry has one token.
        """
        rows = min(tokens, workspace.capacity.rows)
        self.tokens = tokens
        self.overlap = overlap
        self._device = workspace.device
        self.attention = AttentionPlan(workspace, tokens, prefills)
        self.span_rows = OVERLAP_SPAN_ROWS if overlap else IN_LINE_SPAN_ROWS
        self._least_spans = math.ceil(tokens / self.span_rows)
        self.span_count = 0  # in the last batch
        self.lanes = min(tokens, DECODE_LANES) if overlap else self._least_spans + min(rows, DECODE_LANES)

        spans = tokens // self.span_rows + 2 * rows + 1  # activated LoRA gives a row two adapters
        lengths = (tokens, tokens, tokens, 4 + 3 * spans, *self.attention.words)
        # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
        starts = [0, *accumulate(length + -length % 4 for length in lengths)]
        self._sections = [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]
        self._buffer = workspace.device.zeros(starts[-1], dtype=torch.int32)
        (
            self.lora_slots,
            self.positions,
            self.slot_mapping,
            self.spans,
            self.decode_work,
            self.prefill_work,
            self.merges,
        ) = (self._buffer[section] for section in self._sections)

    def shrink_splits(self, parts: int) -> int:
        """In line, the inputs of so many projections are split only as far as it takes to fill the GPU."""
        programs = min(SHRINK_PROGRAMS, 2 * self._device.multiprocessors)
        return max(1, programs // (parts * self._least_spans))

    def fill(self, batch: BatchMetadata) -> None:
        host = np.zeros(len(self._buffer), np.int32)
        lora_slots, positions, slot_mapping, spans, *attention = (host[section] for section in self._sections)
        for section, values in (
            (lora_slots, batch.lora_slots),
            (positions, batch.positions),
            (slot_mapping, batch.slot_mapping),
        ):
            section[: len(values)] = values
        self.attention.write(batch, *attention)

        firsts, lengths = find_runs(lora_slots)
        run, skipped, count = split_segments(lengths, self.span_rows)
        spans[0] = len(run)
        spans[4 : 4 + 3 * len(run)] = np.array([firsts[run] + skipped, count, lora_slots[firsts[run]]]).T.ravel()
        self.span_count = len(run)
        self._device.upload(host, into=self._buffer)
