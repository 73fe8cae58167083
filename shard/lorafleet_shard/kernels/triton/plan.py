"""A step's work lists, in one buffer whose layout depends on the number of tokens alone, as a graph needs."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorafleet_shard.config.scratch.triton import IN_LINE_SPAN_ROWS, SHRINK_PROGRAMS
from lorafleet_shard.kernels import BatchMetadata
from lorafleet_shard.kernels.triton.attention_plan import AttentionPlan
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.segments import find_runs, split_segments

DECODE_LANES = 32  # a lane is a position in the LoRA kernels' grid; the lanes share out a step's spans
OVERLAP_SPAN_ROWS = 16  # the most tokens in a span: consecutive tokens of one adapter, which one program takes
SPANS_START = 4  # the list of spans opens with their number. Each is then (first token, tokens, LoRA slot)


class AttentionWork(NamedTuple):
    """The work lists, on the device, of all the layers with one shape of attention."""

    plan: AttentionPlan
    decodes: Tensor
    prefills: Tensor
    merges: Tensor


class Plan:
    """What the kernels read about a step of up to `tokens` tokens. `fill` uploads it with a single copy.

    Padding is all zeros: position 0, the reserved block, the base model, and attention items with no tokens.
    """

    def __init__(self, workspace: Workspace, tokens: int, overlap: bool, prefills: bool = True) -> None:
        """With `overlap`, the LoRA kernels run during the base matmul, which pays while that waits on memory.

        Without `prefills`, the plan serves only steps in which every entry has one token.
        """
        rows = min(tokens, workspace.capacity.rows)
        self.tokens = tokens
        self.overlap = overlap
        self._device = workspace.device
        self.span_rows = OVERLAP_SPAN_ROWS if overlap else IN_LINE_SPAN_ROWS
        self._least_spans = math.ceil(tokens / self.span_rows)
        self.span_count = 0  # in the last batch
        self.lanes = min(tokens, DECODE_LANES) if overlap else self._least_spans + min(rows, DECODE_LANES)

        self._length = 0
        max_spans = tokens // self.span_rows + 2 * rows + 1  # activated LoRA gives a row two adapters
        self._sections = [self._reserve(length) for length in (tokens, tokens, tokens, SPANS_START + 3 * max_spans)]
        self._attention_sections = {}
        for shape in workspace.model_config.attention_windows:
            plan = AttentionPlan(workspace, shape, tokens, prefills)
            self._attention_sections[shape] = plan, [self._reserve(length) for length in plan.words]

        buffer = workspace.device.zeros(self._length, dtype=torch.int32)
        self._buffer = buffer
        self.lora_slots, self.positions, self.slot_mapping, self.spans = (buffer[at] for at in self._sections)
        self.attention = {
            shape: AttentionWork(plan, *(buffer[at] for at in sections))
            for shape, (plan, sections) in self._attention_sections.items()
        }

    def shrink_splits(self, parts: int) -> int:
        """In line, the inputs of so many projections are split only as far as it takes to fill the GPU."""
        programs = min(SHRINK_PROGRAMS, 2 * self._device.multiprocessors)
        return max(1, programs // (parts * self._least_spans))

    def fill(self, batch: BatchMetadata) -> None:
        host = np.zeros(self._length, np.int32)
        lora_slots, positions, slot_mapping, spans = (host[at] for at in self._sections)
        lora_slots[: len(batch.lora_slots)] = batch.lora_slots
        positions[: len(batch.positions)] = batch.positions
        slot_mapping[: len(batch.slot_mapping)] = batch.slot_mapping
        for plan, (decodes, prefills, merges) in self._attention_sections.values():
            plan.write(batch, host[decodes], host[prefills], host[merges])

        firsts, lengths = find_runs(lora_slots)
        run, offset, count = split_segments(lengths, self.span_rows)
        words = np.array([firsts[run] + offset, count, lora_slots[firsts[run]]]).T.ravel()
        spans[0] = len(run)
        spans[SPANS_START : SPANS_START + len(words)] = words
        self.span_count = len(run)
        self._device.upload(host, into=self._buffer)

    def _reserve(self, length: int) -> slice:
        """The next section of the buffer. Triton would compile a kernel again for a pointer not aligned to 16 bytes."""
        section = slice(self._length, self._length + length)
        self._length += length + -length % 4
        return section
