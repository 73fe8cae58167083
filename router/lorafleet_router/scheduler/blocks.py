"""Allocates the KV cache's blocks for paged attention, with automatic prefix caching."""

import hashlib
import math
from collections import OrderedDict

from lorafleet_router.scheduler.sequence import Sequence


class BlockAllocator:
    """Counts who holds each block. A full block that nobody holds stays in the prefix cache until it is needed."""

    def __init__(self, count: int, tokens: int) -> None:
        self.count = count
        self.tokens = tokens  # in a block
        self._free = list(range(count, 0, -1))  # block 0 is the shard's own, for padding
        self._holders = [0] * (count + 1)
        self._cached: dict[bytes, int] = {}  # the prefix cache, from a hash to its block
        self._hashes: dict[int, bytes] = {}  # its inverse
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and not held, least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def in_use(self) -> int:
        """Held by sequences, not merely cached."""
        return self.count - self.available

    @property
    def taken(self) -> int:
        """Held by sequences, or kept in the prefix cache."""
        return self.count - len(self._free)

    def allocate(self, sequence: Sequence, spare: int) -> tuple[list[int], int] | None:
        """Blocks for all its tokens and how many of them are cache hits, or None if that leaves less than `spare`."""
        length = len(sequence.tokens)
        # The last token must run to give logits, and shared blocks are never written, so its block cannot be a hit.
        # For the prompt's logprobs, every token must run.
        reusable_blocks = (length - 1) // self.tokens if sequence.scores is None else 0
        hits = []
        for index in range(reusable_blocks):
            if (block := self._cached.get(self._hash(sequence, index))) is None:
                break
            hits.append(block)
        fresh = math.ceil(length / self.tokens) - len(hits)
        idle_hits = [block for block in hits if block in self._idle]  # these count as available until they are held
        if fresh + len(idle_hits) + spare > self.available:
            return None
        for block in hits:
            self._idle.pop(block, None)
            self._holders[block] += 1
        return hits + [self.take() for _ in range(fresh)], len(hits)

    def take(self) -> int:
        """A free block, or else the cached one that was used longest ago."""
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._cached[self._hashes.pop(block)]
        self._holders[block] = 1
        return block

    def publish(self, sequence: Sequence, blocks: list[int], first: int, end: int) -> None:
        """Puts `blocks[first:end]`, which are full, in the prefix cache, unless it has their contents already."""
        for index in range(first, end):
            block_hash = self._hash(sequence, index)
            block = blocks[index]
            if self._cached.setdefault(block_hash, block) == block:
                self._hashes[block] = block_hash

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix is worth more than its continuation, so it is evicted later
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hashes:
                self._idle[block] = None
            else:
                self._free.append(block)

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        """A chained hash of the block's tokens, all before them, the tenant and the adapter's digest.

        An adapter's name or slot would not do, since either can pass to other weights. With activated LoRA, a block
        that lies wholly before the adapter's start has the base's hash.
        """
        hashes = sequence.block_hashes
        while len(hashes) <= index:
            end = (len(hashes) + 1) * self.tokens
            parent = hashes[-1] if hashes else hashlib.sha256(sequence.tenant.encode()).digest()
            data = parent + sequence.tokens[end - self.tokens : end].tobytes()
            if sequence.adapter.digest and end > sequence.adapter_start:
                data += f"{sequence.adapter_start} {sequence.adapter.digest}".encode()
            hashes.append(hashlib.sha256(data).digest())
        return hashes[index]
