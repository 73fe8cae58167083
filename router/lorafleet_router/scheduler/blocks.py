"""The ledger of KV blocks, and the prefix cache: the blocks that nobody holds keep their contents until reused."""

import hashlib
from collections import OrderedDict

from lorafleet_router.scheduler.sequence import Sequence


class BlockAllocator:
    def __init__(self, count: int, tokens: int) -> None:
        self.count = count
        self.tokens = tokens
        self._free = list(range(count, 0, -1))  # block 0 is the shard's own, for padding
        self._holders = [0] * (count + 1)
        self._cached: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and not held, least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def in_use(self) -> int:
        """Held by sequences, not merely cached."""
        return self.count - self.available

    def allocate(self, sequence: Sequence, spare: int) -> tuple[list[int], int] | None:
        """Blocks for all its tokens and how many of them are cache hits, or None if that leaves less than `spare`."""
        length = len(sequence.tokens)
        hits = []
        # Shared blocks are never written, and the last token must run to give logits; to be scored, all must.
        for index in range((length - 1) // self.tokens if sequence.scores is None else 0):
            if (block := self._cached.get(self._key(sequence, index))) is None:
                break
            hits.append(block)
        fresh = -(-length // self.tokens) - len(hits)
        if fresh + sum(block in self._idle for block in hits) + spare > self.available:
            return None
        for block in hits:
            self._idle.pop(block, None)
            self._holders[block] += 1
        return hits + [self.take() for _ in range(fresh)], len(hits)

    def take(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._cached[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def publish(self, sequence: Sequence, blocks: list[int], first: int, end: int) -> None:
        for index in range(first, end):
            key = self._key(sequence, index)
            block = blocks[index]
            if self._cached.setdefault(key, block) == block:
                self._keys[block] = key

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix is worth more than its continuation, so it is evicted later
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._free.append(block)

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """Chains the block's tokens to all before them, the tenant and the adapter's digest; never a name or slot.

        A block wholly before the adapter's start has the base's key.
        """
        keys = sequence.block_hashes
        while len(keys) <= index:
            end = (len(keys) + 1) * self.tokens
            parent = keys[-1] if keys else hashlib.sha256(sequence.tenant.encode()).digest()
            data = parent + sequence.tokens[end - self.tokens : end].tobytes()
            if sequence.adapter.digest and end > sequence.adapter_start:
                data += f"{sequence.adapter_start} {sequence.adapter.digest}".encode()
            keys.append(hashlib.sha256(data).digest())
        return keys[index]
