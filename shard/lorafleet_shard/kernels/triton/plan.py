"""A step's work lists, in one buffer whose layout depends on the number of tokens alone, as a graph needs."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import triton

from lorafleet_proto import BASE_SLOT
from lorafleet_shard.kernels import Batch, Ints, ramps, runs
from lorafleet_shard.kernels.memory import Memory
from lorafleet_shard.models.sizes import SHRINK_SPLITS

DECODE_LANES = 32
FEW_DECODES = 16  # up to this, rows alone cannot fill a GPU, so each one's keys are split
KEY_SPLITS = 8


@dataclass(frozen=True)
class Tile:
    """An attention program's shape: M query rows by N keys."""

    M: int
    N: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = None

    @property
    def options(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if value}


class Plan:
    """Padding is all zeros: position 0, the reserved block, the base model, and attention items with no tokens."""

    def __init__(self, memory: Memory, tokens: int, beside: bool) -> None:
        """With `beside`, the LoRA work runs during the base product, which pays while the product waits on memory."""
        model, rows = memory.model, min(tokens, memory.capacity.rows)
        self.tokens, self.beside, self._device = tokens, beside, memory.device
        self.span_rows, self.shrink_splits = (16, SHRINK_SPLITS) if beside else (32, 1)
        self.lanes = min(tokens, DECODE_LANES)

        self._group = model.heads // model.kv_heads
        least = triton.next_power_of_2(self._group)
        # The first pair is the fastest on an H100. Wider heads or float32 would not fit shared memory with it.
        if model.head_size <= 128 and memory.device.dtype.itemsize == 2 and not torch.version.hip:
            # Above 128 registers, a multiprocessor holds one prefill program instead of two.
            self.decode, self.prefill = Tile(max(16, least), 64, 4, 3), Tile(max(128, least), 32, 8, 2, maxnreg=128)
        else:
            self.decode, self.prefill = Tile(max(16, least), 32, 4, 1), Tile(max(32, least), 32, 4, 1)
        useful = triton.next_power_of_2(triton.cdiv(memory.capacity.context, 2 * self.decode.N))
        self.key_splits = min(KEY_SPLITS, useful) if tokens <= FEW_DECODES else 1

        self.decodes = rows
        self.prefills = min(tokens // 2, rows) + tokens // (self.prefill.M // self._group)
        spans = tokens // self.span_rows + 2 * rows + 1  # activated LoRA gives a row two adapters
        lengths = (tokens, tokens, tokens, 4 * self.decodes, 4 * self.prefills, 4 + 3 * spans)
        # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
        self._starts = [0, *accumulate(length + -length % 4 for length in lengths)]
        self._buffer = memory.device.zeros(self._starts[-1], dtype=torch.int32)
        self.slots, self.positions, self.places, self.decode_work, self.prefill_work, self.spans = (
            self._buffer.tensor_split(self._starts[1:-1])
        )

    def fill(self, batch: Batch) -> None:
        single = batch.counts == 1
        decodes = np.stack([batch.firsts, batch.counts, batch.starts, batch.rows], 1)[single]

        entry, skipped, count = _cut(np.where(single, 0, batch.counts), self.prefill.M // self._group)
        prefills = np.stack([batch.firsts[entry] + skipped, count, batch.starts[entry] + skipped, batch.rows[entry]], 1)

        slots = np.full(self.tokens, BASE_SLOT)
        slots[: len(batch.positions)] = batch.slots
        firsts, lengths = runs(slots)
        run, skipped, count = _cut(lengths, self.span_rows)
        spans = np.stack([firsts[run] + skipped, count, slots[firsts[run]]], 1)

        if not self.beside:  # no graph fixes the grid
            self.lanes = len(spans)

        host = np.zeros(len(self._buffer), np.int32)
        sections = (
            slots,
            batch.positions,
            batch.places,
            _longest_first(decodes),
            _longest_first(prefills),
            np.concatenate([[len(spans), 0, 0, 0], spans.ravel()]),
        )
        for section, values in zip(np.split(host, self._starts[1:-1]), sections, strict=True):
            section[: len(values)] = values
        self._device.upload(host, into=self._buffer)


def _cut(lengths: Ints, size: int) -> tuple[Ints, Ints, Ints]:
    """Cuts each length into pieces of at most `size`: whose each piece is, where it begins, and its length."""
    pieces = -(-lengths // size)
    owner, skipped = np.repeat(np.arange(len(lengths)), pieces), ramps(pieces) * size
    return owner, skipped, np.minimum(lengths[owner] - skipped, size)


def _longest_first(work: Ints) -> Ints:
    """So that the GPU does not end the launch waiting on one long item."""
    return work[np.argsort(-work[:, 2])].ravel()
