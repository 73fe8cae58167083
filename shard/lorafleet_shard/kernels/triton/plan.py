"""Everything that the GPU's kernels read about one step, in a single buffer on the device.

A CUDA graph fixes addresses and grids. So the buffer's layout and the grids depend only on the most tokens that a step
may have, and all that differs from step to step is data in the buffer.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorafleet_shard.config.scratch.triton import IN_LINE_SPAN_ROWS, SHRINK_PROGRAMS
from lorafleet_shard.kernels import BatchMetadata
from lorafleet_shard.kernels.triton.attention_plan import AttentionPlan
from lorafleet_shard.kernels.triton.lora import SPAN_WORDS, SPANS_HEADER_WORDS
from lorafleet_shard.kernels.triton.recurrent import ENTRY_WORDS
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.segments import find_runs, split_segments

# A span is SGMV's segment: consecutive tokens of one adapter, which one program of a LoRA kernel takes at once.
# A lane is a position on the last axis of those kernels' grids. The lanes take a step's spans in turn.
DECODE_LANES = 32  # the most lanes for decoding rows, each of which may be a span of its own
OVERLAP_SPAN_ROWS = 16  # the most tokens in a span, where the LoRA kernels overlap the base matmul
# Sections start at multiples of 16 bytes, since Triton would compile a kernel again for a pointer that does not.
ALIGNMENT_WORDS = 4


class AttentionWork(NamedTuple):
    """The work lists, on the device, of all the layers with one shape of attention. `attention` gives their fields."""

    plan: AttentionPlan
    decodes: Tensor
    prefills: Tensor
    merges: Tensor


class Plan:
    """What the kernels read about a step of up to `tokens` tokens. `fill` uploads it with a single copy.

    These are views of one int32 buffer:

    lora_slots, positions:  (tokens,), as in `BatchMetadata`
    slot_mappings:          (tokens,) for each KV cache group
    spans:                  the LoRA kernels' work list; see `lora`
    attention:              an `AttentionWork` for each shape of attention in the model
    entries, token_entries: the work lists of recurrent layers, if there are any; see `recurrent`

    Padding is all zeros: position 0, the reserved block, the base model, and attention items with no tokens.
    """

    def __init__(self, workspace: Workspace, tokens: int, *, overlap: bool, prefills: bool = True) -> None:
        """With `overlap`, the LoRA kernels run during the base matmul, which pays while that waits on memory.

        Without `prefills`, the plan serves only steps in which every entry has one token.
        """
        max_rows = min(tokens, workspace.capacity.rows)
        self.tokens = tokens
        self.overlap = overlap
        self._device = workspace.device
        self.span_rows = OVERLAP_SPAN_ROWS if overlap else IN_LINE_SPAN_ROWS
        self._min_spans = math.ceil(tokens / self.span_rows)  # when all tokens have the same adapter
        self.span_count = 0  # in the batch that it was last filled with
        if overlap:
            self.lanes = min(tokens, DECODE_LANES)
        else:
            self.lanes = self._min_spans + min(max_rows, DECODE_LANES)

        # Each run of one adapter may end in a span that is not full. Activated LoRA gives a row two such runs, and
        # the padding is one more.
        max_spans = tokens // self.span_rows + 2 * max_rows + 1
        spans_words = SPANS_HEADER_WORDS.value + SPAN_WORDS.value * max_spans
        self._buffer_words = 0
        self._sections = [self._reserve(words) for words in (tokens, tokens, spans_words)]
        self._slot_sections = [self._reserve(tokens) for _ in range(workspace.num_groups)]
        self._attention_sections = {}
        for shape in workspace.model_config.attention_windows:
            plan = AttentionPlan(workspace, shape, tokens, prefills=prefills)
            self._attention_sections[shape] = plan, [self._reserve(words) for words in plan.list_words]
        self.max_entries = max_rows if workspace.model_config.recurrent_shapes else 0
        self._entries_section = self._reserve(ENTRY_WORDS.value * self.max_entries)
        self._token_entries_section = self._reserve(tokens if self.max_entries else 0)

        buffer = workspace.device.zeros(self._buffer_words, dtype=torch.int32)
        self._buffer = buffer
        self.lora_slots, self.positions, self.spans = (buffer[section] for section in self._sections)
        self.slot_mappings = [buffer[section] for section in self._slot_sections]
        self.entries = buffer[self._entries_section]
        self.token_entries = buffer[self._token_entries_section]
        self.attention = {
            shape: AttentionWork(plan, decodes=buffer[decodes], prefills=buffer[prefills], merges=buffer[merges])
            for shape, (plan, (decodes, prefills, merges)) in self._attention_sections.items()
        }

    def shrink_splits(self, projections: int) -> int:
        """The splits of K for an in-line shrink of so many projections: only as many as it takes to fill the GPU."""
        programs = min(SHRINK_PROGRAMS, 2 * self._device.multiprocessors)
        return max(1, programs // (projections * self._min_spans))

    def fill(self, batch: BatchMetadata) -> None:
        """Builds the batch's work lists on the host, and starts their copy to the device."""
        host = np.zeros(self._buffer_words, np.int32)
        lora_slots, positions, spans = (host[section] for section in self._sections)
        lora_slots[: len(batch.lora_slots)] = batch.lora_slots
        positions[: len(batch.positions)] = batch.positions
        for section, slots in zip(self._slot_sections, batch.slot_mapping, strict=True):
            host[section][: len(slots)] = slots
        for plan, (decodes, prefills, merges) in self._attention_sections.values():
            plan.write(batch, host[decodes], host[prefills], host[merges])
        if self.max_entries:
            num_entries = len(batch.rows)
            host[self._entries_section][: ENTRY_WORDS.value * num_entries] = batch.state_entries.ravel()
            host[self._token_entries_section][: len(batch.positions)] = np.arange(num_entries).repeat(batch.query_lens)

        # The base model's tokens and the padding get spans too, since the kernels must write their outputs.
        run_starts, run_lengths = find_runs(lora_slots)
        runs, offsets, num_tokens = split_segments(run_lengths, self.span_rows)  # each is (spans,)
        starts = run_starts[runs]
        words = np.array([starts + offsets, num_tokens, lora_slots[starts]]).T.ravel()
        self.span_count = len(runs)
        spans[0] = self.span_count
        header_words = SPANS_HEADER_WORDS.value
        spans[header_words : header_words + len(words)] = words
        self._device.upload(host, into=self._buffer)

    def _reserve(self, words: int) -> slice:
        """Adds a section of so many int32 words to the buffer's layout, and returns where it lies."""
        section = slice(self._buffer_words, self._buffer_words + words)
        padding = -words % ALIGNMENT_WORDS
        self._buffer_words += words + padding
        return section
