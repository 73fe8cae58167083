"""A step's work lists, in buffers that stay where they are, as a graph needs."""

import numpy as np
import torch

from lorafleet_proto import BASE_SLOT
from lorafleet_shard.kernels import BatchMetadata
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.segments import Ints, find_runs, split_segments

SPAN_TOKENS = 48  # the most tokens in a span: consecutive tokens of one adapter, which one LoRA job takes
ITEM_QUERIES = 48  # the most queries in one job of attention: its tokens times the query heads of a KV head


class Plan:
    """Cuts a step into jobs: spans for the LoRA kernels, and items, each a few tokens of one row, for attention."""

    def __init__(self, workspace: Workspace) -> None:
        max_tokens = workspace.capacity.rows + workspace.capacity.prefill_tokens
        # One list of items serves all layers, so it follows the layer with the most queries for a token.
        queries_per_kv = max(layer.attention_shape.queries_per_kv for layer in workspace.model_config.layers)
        self._item_tokens = max(1, ITEM_QUERIES // queries_per_kv)
        # For each token, as in `BatchMetadata`:
        self.lora_slots = torch.zeros(max_tokens, dtype=torch.int32)
        self.positions = torch.zeros(max_tokens, dtype=torch.int32)
        self.slot_mapping = torch.zeros(max_tokens, dtype=torch.int32)
        self.spans = torch.zeros(max_tokens, 3, dtype=torch.int32)  # (first token, tokens, LoRA slot)
        self.items = torch.zeros(max_tokens, 4, dtype=torch.int32)  # (first token, tokens, first position, row)
        # How much of each the current step uses:
        self.tokens = 0
        self.span_count = 0
        self.item_count = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        """Steps of the same shape make the same launches."""
        return self.tokens, self.span_count, self.item_count

    def fill(self, batch: BatchMetadata) -> None:
        self.fill_adapters(batch.lora_slots)
        self.positions.numpy()[: self.tokens] = batch.positions
        self.slot_mapping.numpy()[: self.tokens] = batch.slot_mapping
        entry, offset, count = split_segments(batch.query_lens, self._item_tokens)
        position = batch.start_positions[entry] + offset
        items = np.array([batch.query_start_loc[entry] + offset, count, position, batch.rows[entry]]).T
        self.item_count = len(items)
        # The costliest come first, so that the threads do not end up waiting for one of them.
        self.items.numpy()[: len(items)] = items[np.argsort(-count * (count + position))]

    def fill_adapters(self, lora_slots: Ints) -> None:
        """Fills all that a pass with no attention needs. Tokens of the base model are in no span."""
        self.tokens = len(lora_slots)
        self.lora_slots.numpy()[: self.tokens] = lora_slots
        firsts, lengths = find_runs(lora_slots)
        slots = lora_slots[firsts]
        run, offset, count = split_segments(np.where(slots == BASE_SLOT, 0, lengths), SPAN_TOKENS)
        self.span_count = len(run)
        self.spans.numpy()[: len(run)] = np.array([firsts[run] + offset, count, slots[run]]).T
