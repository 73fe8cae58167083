"""Cuts a step's attention into work items of similar length (flash-decoding), within bounds that a graph can fix.

A query tile is one decoding token, or as many tokens of one prompt as a program takes. Where its keys are many more
than a fair share of the launch, they are split among several items, whose partial results `merge` joins.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lorafleet_shard.config.layer import AttentionShape
from lorafleet_shard.config.scratch.triton import DECODE_PROGRAMS, MAX_MULTIPROCESSORS, PREFILL_PROGRAMS
from lorafleet_shard.kernels import BatchMetadata
from lorafleet_shard.kernels.triton.attention import ITEM_WORDS, MAX_SPLITS, MERGE_WORDS
from lorafleet_shard.kernels.triton.attention_tiles import Tile, attention_tiles
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.segments import Ints, segment_offsets, split_segments

SPLIT_KEYS = 64  # the fewest keys in a split, so a query tile with less than twice this is never split
KEYS_PER_QUERY = 4  # each query row of a split writes a partial result, which costs about as much as reading a key


@dataclass(frozen=True)
class Launch:
    """The bounds of one launch of `attend`."""

    tile: Tile
    tile_tokens: int
    fair_items: int  # so many items fill the GPU; split tiles never have more among them
    items: int  # the grid
    partials: int  # partial results, each of one token over one split


class AttentionPlan:
    """Makes the work lists for all layers with one shape of attention, in steps of up to `tokens` tokens."""

    def __init__(self, workspace: Workspace, shape: AttentionShape, tokens: int, prefills: bool) -> None:
        rows = min(tokens, workspace.capacity.rows)
        multiprocessors = min(workspace.device.multiprocessors, MAX_MULTIPROCESSORS)
        self._group = shape.queries_per_kv
        # The layers share the lists, so these follow the layer that looks furthest back.
        windows = workspace.model_config.attention_windows[shape]
        self._reach = max(window or workspace.capacity.context for window in windows)
        self._most_splits = min(max(self._reach // SPLIT_KEYS, 1), MAX_SPLITS.value)

        def launch(tile: Tile, tile_tokens: int, tiles: int, programs: int) -> Launch:
            fair_items = max(1, multiprocessors * programs // shape.num_kv_heads)
            items = min(tiles + fair_items, tiles * self._most_splits)
            partials = min(fair_items * tile_tokens, tokens * self._most_splits) if tiles else 0
            return Launch(tile, tile_tokens, fair_items, items, partials)

        decode_tile, prefill_tile = attention_tiles(shape, workspace.device)
        prefill_tokens = prefill_tile.M // self._group
        prefill_tiles = min(tokens // 2, rows) + tokens // prefill_tokens if prefills else 0
        self.decode = launch(decode_tile, tile_tokens=1, tiles=rows, programs=DECODE_PROGRAMS)
        self.prefill = launch(prefill_tile, prefill_tokens, tiles=prefill_tiles, programs=PREFILL_PROGRAMS)
        self.partials = self.decode.partials + self.prefill.partials

        merges = min(tokens, self.partials // 2) if self._most_splits > 1 else 0
        self.merge_lanes = min(merges, max(1, multiprocessors * DECODE_PROGRAMS // shape.num_heads))
        # The lengths of the three lists that `write` fills.
        self.words = (
            ITEM_WORDS.value * self.decode.items,
            ITEM_WORDS.value * self.prefill.items,
            MERGE_WORDS.value * (1 + merges),
        )

    def write(
        self, batch: BatchMetadata, decodes: NDArray[np.int32], prefills: NDArray[np.int32], merges: NDArray[np.int32]
    ) -> None:
        """Fills three lists of zeros, in the forms that `attention` describes."""
        single = batch.query_lens == 1
        merged = 0
        merge_lines = merges.reshape(-1, MERGE_WORDS.value)[1:]
        for launch, counts, section, first_partial in (
            (self.decode, np.where(single, 1, 0), decodes, 0),
            (self.prefill, np.where(single, 0, batch.query_lens), prefills, self.decode.partials),
        ):
            if counts.any():
                items, joins = self._items(launch, batch, counts, first_partial)
                section.reshape(-1, ITEM_WORDS.value)[: len(items)] = items
                merge_lines[merged : merged + len(joins)] = joins
                merged += len(joins)
        merges[0] = merged

    def _items(self, launch: Launch, batch: BatchMetadata, counts: Ints, first_partial: int) -> tuple[Ints, Ints]:
        """For `counts` tokens of each entry: the lines of the work list, and those of the merge list."""
        entry, skipped, count = split_segments(counts, launch.tile_tokens)
        first = batch.query_start_loc[entry] + skipped
        position = batch.start_positions[entry] + skipped
        keys = np.minimum(position, self._reach) + count

        fair_share = max(SPLIT_KEYS, -(-keys.sum() // launch.fair_items))
        shortest = np.maximum(fair_share, KEYS_PER_QUERY * self._group * count)
        splits = np.minimum(np.maximum(keys // shortest, 1), self._most_splits)
        merged_tokens = np.where(splits > 1, count, 0)
        partials = merged_tokens * splits
        partial = first_partial + partials.cumsum() - partials

        # Longest first, so that the GPU does not end the launch waiting on one long item.
        order = (keys // splits).argsort()[::-1]
        tiles = np.array([first, count, position, batch.rows[entry], splits, partial])
        items = np.vstack([tiles[:, order.repeat(splits[order])], segment_offsets(splits[order])])

        tile, offset, _ = split_segments(merged_tokens, 1)
        joins = np.array([first[tile] + offset, splits[tile], partial[tile] + offset * splits[tile]])
        return items.T, joins.T
