"""A step's work lists, in buffers that stay where they are, as a graph needs."""

import numpy as np
import torch

from lorafleet_proto import BASE_SLOT
from lorafleet_shard.kernels import BatchMetadata
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.segments import Ints, find_runs, split_segments

SPAN_TOKENS = 48  # of one adapter, in one job of the LoRA kernels
ITEM_QUERIES = 48  # tokens times the query heads of a KV head, in one job of attention


class Plan:
    def __init__(self, workspace: Workspace) -> None:
        most = workspace.capacity.rows + workspace.capacity.prefill_tokens
        self._item_tokens = max(1, ITEM_QUERIES * workspace.model_config.kv_heads // workspace.model_config.heads)
        # For each token:
        self.lora_slots = torch.zeros(most, dtype=torch.int32)
        self.positions = torch.zeros(most, dtype=torch.int32)
        self.slot_mapping = torch.zeros(most, dtype=torch.int32)
        self.spans = torch.zeros(most, 3, dtype=torch.int32)  # see `source.lora.add_lora`
        self.items = torch.zeros(most, 4, dtype=torch.int32)  # see `source.attention.attend`
        self.tokens = self.span_count = self.item_count = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        """Steps of the same shape make the same launches."""
        return self.tokens, self.span_count, self.item_count

    def fill(self, batch: BatchMetadata) -> None:
        self.fill_adapters(batch.lora_slots)
        self.positions.numpy()[: self.tokens] = batch.positions
        self.slot_mapping.numpy()[: self.tokens] = batch.slot_mapping
        entry, skipped, count = split_segments(batch.query_lens, self._item_tokens)
        items = np.array(
            [batch.query_start_loc[entry] + skipped, count, batch.start_positions[entry] + skipped, batch.rows[entry]]
        ).T
        self.item_count = len(items)
        # The longest come first, so that the team does not end up waiting for one of them.
        self.items.numpy()[: len(items)] = items[np.argsort(-items[:, 1] * (items[:, 1] + items[:, 2]))]

    def fill_adapters(self, lora_slots: Ints) -> None:
        """All that a pass with no attention needs. `lora_slots` has each token's adapter."""
        self.tokens = len(lora_slots)
        self.lora_slots.numpy()[: self.tokens] = lora_slots
        firsts, lengths = find_runs(lora_slots)
        run, skipped, count = split_segments(lengths * (lora_slots[firsts] != BASE_SLOT), SPAN_TOKENS)
        self.span_count = len(run)
        self.spans.numpy()[: len(run)] = np.array([firsts[run] + skipped, count, lora_slots[firsts[run]]]).T
