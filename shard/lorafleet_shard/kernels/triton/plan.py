"""A step's work lists, in one buffer whose layout depends on the number of tokens alone, as a graph needs."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from lorafleet_shard.kernels import Batch, Ints, ramps, runs
from lorafleet_shard.kernels.memory import Memory
from lorafleet_shard.models.scratch.triton import SHRINK_SPLITS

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
        host = np.zeros(self._starts[-1], np.int32)
        slots, positions, places, decodes, prefills, spans = (host[a:b] for a, b in pairwise(self._starts))
        for section, values in (slots, batch.slots), (positions, batch.positions), (places, batch.places):
            section[: len(values)] = values

        single = batch.counts == 1
        _write_longest_first(decodes, np.array([batch.firsts, batch.counts, batch.starts, batch.rows]).T[single])
        if not single.all():
            entry, skipped, count = _cut(batch.counts * ~single, self.prefill.M // self._group)
            pieces = [batch.firsts[entry] + skipped, count, batch.starts[entry] + skipped, batch.rows[entry]]
            _write_longest_first(prefills, np.array(pieces).T)

        firsts, lengths = runs(slots[: self.tokens])
        run, skipped, count = _cut(lengths, self.span_rows)
        spans[0] = len(run)
        spans[4 : 4 + 3 * len(run)] = np.array([firsts[run] + skipped, count, slots[firsts[run]]]).T.ravel()
        if not self.beside:  # no graph fixes the grid
            self.lanes = len(run)
        self._device.upload(host, into=self._buffer)


def _cut(lengths: Ints, size: int) -> tuple[Ints, Ints, Ints]:
    """Cuts each length into pieces of at most `size`: whose each piece is, where it begins, and its length."""
    pieces = (lengths + (size - 1)) // size
    owner, skipped = np.arange(len(lengths)).repeat(pieces), ramps(pieces) * size
    return owner, skipped, np.minimum(lengths[owner] - skipped, size)


def _write_longest_first(section: NDArray[np.int32], work: Ints) -> None:
    """So that the GPU does not end the launch waiting on one long item."""
    section[: work.size] = work[work[:, 2].argsort()[::-1]].ravel()
