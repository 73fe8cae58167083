"""How the size of the KV cache and the length of a request bound each other, which sliding windows change."""

import math
from bisect import bisect_right

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.scheduler.blocks import blocks_to_run


class KVSizing:
    """The KV cache of a model whose requests have up to `context` tokens. Blocks count as `Capacity.blocks` does."""

    def __init__(self, info: pb.InfoReply, context: int) -> None:
        # KV cache groups cost some padding, so there are none unless a request can outgrow a window.
        slides = any(0 < window < context for window in info.windows[:])
        self.windows = info.windows[:] if slides else []
        self.block_bytes = info.sizes.grouped_block if slides else info.sizes.block
        self._block_tokens = info.block_tokens
        self._context = context

    def blocks_for(self, length: int, prefill_tokens: int) -> int:
        """The smallest cache that can run one sequence of this length, in steps of so many prompt tokens."""
        windows = self.windows or [0]
        blocks = sum(blocks_to_run(length, window, prefill_tokens, self._block_tokens) for window in windows)
        return math.ceil(blocks / len(windows))

    def longest_in(self, blocks: int, prefill_tokens: int) -> int:
        """The longest sequence that a cache of this size can run. Sliding windows make that more than it holds."""
        if not self.windows:
            return blocks * self._block_tokens
        lengths = range(0, self._context + self._block_tokens, self._block_tokens)
        return lengths[bisect_right(lengths, blocks, key=lambda length: self.blocks_for(length, prefill_tokens)) - 1]
