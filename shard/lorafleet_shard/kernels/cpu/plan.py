"""A step's work lists, in buffers that stay where they are, as a graph needs."""

import numpy as np
import torch

from lorafleet_proto import BASE_SLOT
from lorafleet_shard.kernels import Batch
from lorafleet_shard.kernels.workspace import Memory
from lorafleet_shard.segments import Ints, cut, runs

SPAN_TOKENS = 48  # of one adapter, in one job of the LoRA kernels
ITEM_QUERIES = 48  # tokens times the query heads of a KV head, in one job of attention


class Plan:
    def __init__(self, memory: Memory) -> None:
        most = memory.capacity.rows + memory.capacity.prefill_tokens
        self._item_tokens = max(1, ITEM_QUERIES * memory.model.kv_heads // memory.model.heads)
        # For each token:
        self.slots = torch.zeros(most, dtype=torch.int32)
        self.positions = torch.zeros(most, dtype=torch.int32)
        self.places = torch.zeros(most, dtype=torch.int32)
        self.spans = torch.zeros(most, 3, dtype=torch.int32)  # see `source.lora.add_lora`
        self.items = torch.zeros(most, 4, dtype=torch.int32)  # see `source.attention.attend`
        self.tokens = self.span_count = self.item_count = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        """Steps of the same shape make the same launches."""
        return self.tokens, self.span_count, self.item_count

    def fill(self, batch: Batch) -> None:
        self.fill_adapters(batch.slots)
        self.positions.numpy()[: self.tokens] = batch.positions
        self.places.numpy()[: self.tokens] = batch.places
        entry, skipped, count = cut(batch.counts, self._item_tokens)
        items = np.array([batch.firsts[entry] + skipped, count, batch.starts[entry] + skipped, batch.rows[entry]]).T
        self.item_count = len(items)
        # The longest come first, so that the team does not end up waiting for one of them.
        self.items.numpy()[: len(items)] = items[np.argsort(-items[:, 1] * (items[:, 1] + items[:, 2]))]

    def fill_adapters(self, slots: Ints) -> None:
        """All that a pass with no attention needs. `slots` has each token's adapter."""
        self.tokens = len(slots)
        self.slots.numpy()[: self.tokens] = slots
        firsts, lengths = runs(slots)
        run, skipped, count = cut(lengths * (slots[firsts] != BASE_SLOT), SPAN_TOKENS)
        self.span_count = len(run)
        self.spans.numpy()[: len(run)] = np.array([firsts[run] + skipped, count, slots[firsts[run]]]).T
