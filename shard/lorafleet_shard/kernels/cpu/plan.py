"""What the CPU's kernels read about one step. The buffers never move, since a recorded graph holds their addresses."""

import numpy as np
import torch

from lorafleet_proto import BASE_SLOT
from lorafleet_shard.kernels import BatchMetadata
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.segments import Ints, find_runs, split_segments

SPAN_TOKENS = 48  # the most tokens in a span
ITEM_QUERIES = 48  # the most queries in a work item: its tokens times the query heads that share a KV head


class Plan:
    """Cuts a step into two work lists, from which the threads take their jobs.

    A span is SGMV's segment: consecutive tokens of one adapter, for the LoRA kernel. A work item is consecutive tokens
    of one sequence, for paged attention, which has a job for each item and KV head.
    """

    def __init__(self, workspace: Workspace) -> None:
        max_tokens = workspace.capacity.rows + workspace.capacity.prefill_tokens
        # One list of items serves all layers, so it follows the layer with the most queries for a token.
        queries_per_kv = max(shape.queries_per_kv for shape in workspace.model_config.attention_windows)
        self._item_tokens = max(1, ITEM_QUERIES // queries_per_kv)
        # For each token, as in `BatchMetadata`:
        self.lora_slots = torch.zeros(max_tokens, dtype=torch.int32)
        self.positions = torch.zeros(max_tokens, dtype=torch.int32)
        self._slot_mapping = torch.zeros(workspace.num_groups, max_tokens, dtype=torch.int32)
        self.slot_mappings = tuple(self._slot_mapping)  # by KV cache group
        self.spans = torch.zeros(max_tokens, 3, dtype=torch.int32)  # (first token, tokens, LoRA slot)
        self.items = torch.zeros(max_tokens, 4, dtype=torch.int32)  # (first token, tokens, first position, row)
        self.entries = torch.zeros(workspace.capacity.rows, 4, dtype=torch.int32)  # see `BatchMetadata.state_entries`
        self._is_recurrent = bool(workspace.model_config.recurrent_shapes)
        # How much of each the current step uses:
        self.tokens = 0
        self.span_count = 0
        self.item_count = 0
        self.entry_count = 0  # it stays 0 unless the model has recurrent layers

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Steps of the same shape make the same launches."""
        return self.tokens, self.span_count, self.item_count, self.entry_count

    def fill(self, batch: BatchMetadata) -> None:
        """Overwrites the plan with this batch."""
        self.fill_adapters(batch.lora_slots)
        self.positions.numpy()[: self.tokens] = batch.positions
        self._slot_mapping.numpy()[:, : self.tokens] = batch.slot_mapping
        entries, offsets, num_tokens = split_segments(batch.query_lens, self._item_tokens)  # each is (items,)
        first_tokens = batch.query_start_loc[entries] + offsets
        first_positions = batch.start_positions[entries] + offsets
        items = np.array([first_tokens, num_tokens, first_positions, batch.rows[entries]]).T
        self.item_count = len(items)
        # The costliest come first, so that the threads do not end up waiting for one of them.
        costs = num_tokens * (first_positions + num_tokens)  # queries times keys
        self.items.numpy()[: len(items)] = items[np.argsort(-costs)]
        if self._is_recurrent:
            self.entry_count = len(batch.rows)
            self.entries.numpy()[: self.entry_count] = batch.state_entries[np.argsort(-batch.query_lens)]

    def fill_adapters(self, lora_slots: Ints) -> None:
        """Fills all that a pass with no attention needs. Tokens of the base model are in no span."""
        self.tokens = len(lora_slots)
        self.lora_slots.numpy()[: self.tokens] = lora_slots
        run_starts, run_lengths = find_runs(lora_slots)
        run_slots = lora_slots[run_starts]
        lora_lengths = np.where(run_slots == BASE_SLOT, 0, run_lengths)
        runs, offsets, num_tokens = split_segments(lora_lengths, SPAN_TOKENS)  # each is (spans,)
        self.span_count = len(runs)
        self.spans.numpy()[: len(runs)] = np.array([run_starts[runs] + offsets, num_tokens, run_slots[runs]]).T
