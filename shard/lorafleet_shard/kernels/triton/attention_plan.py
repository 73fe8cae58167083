"""Plans flash-decoding (split-KV): cuts a step's attention into work items of similar length, for the GPU to share out.

A query tile is one decoding token, or as many tokens of one prompt as a program takes. Most tiles are one work item.
A tile with many more keys than a fair share of the launch is split along its keys into several items. Each of those
writes a partial result for each of its tokens, and `merge` joins them.

The number of splits is bounded by the size of the GPU, not by the length of the context. So the grids and the scratch
memory have bounds that a CUDA graph can fix. `attention` describes the fields of the lists.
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

MIN_SPLIT_KEYS = 64  # the fewest keys in a split, so a query tile with less than twice this is never split
# A split also has at least this many keys for each of its query rows. Each of those rows writes a partial result, which
# costs about as much as reading a key.
MIN_KEYS_PER_QUERY = 4


@dataclass(frozen=True)
class Launch:
    """The bounds of one launch of `attend`: that of a step's decoding tokens, or that of its prompt tokens."""

    tile: Tile
    tile_tokens: int  # the most tokens in a query tile
    items_to_fill_gpu: int  # all the tiles that are split never have more items than this between them
    max_items: int  # the length of the work list, and of the grid
    max_partials: int  # a partial result is that of one token over one split


class AttentionPlan:
    """Makes the work lists for all layers with one shape of attention, in steps of up to `tokens` tokens."""

    def __init__(self, workspace: Workspace, shape: AttentionShape, tokens: int, *, prefills: bool) -> None:
        max_rows = min(tokens, workspace.capacity.rows)
        multiprocessors = min(workspace.device.multiprocessors, MAX_MULTIPROCESSORS)
        self._queries_per_kv = shape.queries_per_kv
        # The layers share the lists, so the lists follow the layer that looks furthest back.
        windows = workspace.model_config.attention_windows[shape]
        self._max_window = max(window or workspace.capacity.context for window in windows)
        self._max_splits = min(max(self._max_window // MIN_SPLIT_KEYS, 1), MAX_SPLITS.value)

        def bound_launch(tile: Tile, tile_tokens: int, max_tiles: int, programs_per_multiprocessor: int) -> Launch:
            # An item has one program for each KV head.
            items_to_fill_gpu = max(1, multiprocessors * programs_per_multiprocessor // shape.num_kv_heads)
            return Launch(
                tile=tile,
                tile_tokens=tile_tokens,
                items_to_fill_gpu=items_to_fill_gpu,
                max_items=min(max_tiles + items_to_fill_gpu, max_tiles * self._max_splits),
                max_partials=min(items_to_fill_gpu * tile_tokens, tokens * self._max_splits) if max_tiles else 0,
            )

        decode_tile, prefill_tile = attention_tiles(shape, workspace.device)
        self.decode = bound_launch(
            decode_tile, tile_tokens=1, max_tiles=max_rows, programs_per_multiprocessor=DECODE_PROGRAMS
        )
        # A prefill has two tokens or more, and may end in a tile that is not full.
        max_prefills = min(tokens // 2, max_rows)
        prefill_tile_tokens = prefill_tile.M // self._queries_per_kv
        self.prefill = bound_launch(
            prefill_tile,
            tile_tokens=prefill_tile_tokens,
            max_tiles=max_prefills + tokens // prefill_tile_tokens if prefills else 0,
            programs_per_multiprocessor=PREFILL_PROGRAMS,
        )
        self.partials = self.decode.max_partials + self.prefill.max_partials  # in one tensor, with decode's first

        # A token that needs a merge has two partial results or more.
        max_merges = min(tokens, self.partials // 2) if self._max_splits > 1 else 0
        self.merge_lanes = min(max_merges, max(1, multiprocessors * DECODE_PROGRAMS // shape.num_heads))
        # The lengths, in int32 words, of the three lists that `write` fills.
        self.list_words = (
            ITEM_WORDS.value * self.decode.max_items,
            ITEM_WORDS.value * self.prefill.max_items,
            MERGE_WORDS.value * (1 + max_merges),
        )

    def write(
        self, batch: BatchMetadata, decodes: NDArray[np.int32], prefills: NDArray[np.int32], merges: NDArray[np.int32]
    ) -> None:
        """Fills the two work lists and the merge list, which must be all zeros. An entry of one token is a decode."""
        is_decode = batch.query_lens == 1
        merge_list = merges.reshape(-1, MERGE_WORDS.value)[1:]  # the first row holds the number of entries
        num_merges = 0
        for launch, query_lens, work_list, first_partial in (
            (self.decode, np.where(is_decode, 1, 0), decodes, 0),
            (self.prefill, np.where(is_decode, 0, batch.query_lens), prefills, self.decode.max_partials),
        ):
            if query_lens.any():
                items, merge_entries = self._split_into_items(launch, batch, query_lens, first_partial)
                work_list.reshape(-1, ITEM_WORDS.value)[: len(items)] = items
                merge_list[num_merges : num_merges + len(merge_entries)] = merge_entries
                num_merges += len(merge_entries)
        merges[0] = num_merges

    def _split_into_items(
        self, launch: Launch, batch: BatchMetadata, query_lens: Ints, first_partial: int
    ) -> tuple[Ints, Ints]:
        """One launch's work items as (items, ITEM_WORDS), and its entries of the merge list as (tokens, MERGE_WORDS).

        `query_lens` is the batch's, with 0 for each entry that belongs to the other launch.
        """
        # Cut the entries into query tiles. These arrays, and those of the next part, have an element for each tile.
        entries, offsets, num_tokens = split_segments(query_lens, launch.tile_tokens)
        first_tokens = batch.query_start_loc[entries] + offsets
        positions = batch.start_positions[entries] + offsets
        num_keys = np.minimum(positions, self._max_window) + num_tokens

        # Give each tile as many splits as it has fair shares of the keys, and room for their partial results.
        fair_share = max(MIN_SPLIT_KEYS, -(-num_keys.sum() // launch.items_to_fill_gpu))  # rounded up
        min_split_keys = np.maximum(fair_share, MIN_KEYS_PER_QUERY * self._queries_per_kv * num_tokens)
        num_splits = np.minimum(np.maximum(num_keys // min_split_keys, 1), self._max_splits)
        merged_tokens = np.where(num_splits > 1, num_tokens, 0)
        num_partials = merged_tokens * num_splits
        first_partials = first_partial + num_partials.cumsum() - num_partials

        # An item is its tile's fields and the number of its split. The longest come first, so that the GPU does not
        # end the launch waiting on one long item.
        order = (num_keys // num_splits).argsort()[::-1]
        ordered_splits = num_splits[order]
        tile_fields = np.array([first_tokens, num_tokens, positions, batch.rows[entries], num_splits, first_partials])
        items = np.vstack([tile_fields[:, order.repeat(ordered_splits)], segment_offsets(ordered_splits)])

        # Each token of a tile that was split gets an entry in the merge list.
        tiles, token_in_tile, _ = split_segments(merged_tokens, 1)
        token_splits = num_splits[tiles]
        merge_entries = np.array(
            [first_tokens[tiles] + token_in_tile, token_splits, first_partials[tiles] + token_in_tile * token_splits]
        )
        return items.T, merge_entries.T
