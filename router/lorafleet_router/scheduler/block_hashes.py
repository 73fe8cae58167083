"""The keys of the prefix cache."""

import hashlib

from lorafleet_router.scheduler.sequence import Sequence


def block_hash(sequence: Sequence, index: int, block_tokens: int) -> bytes:
    """A chained hash of the block's tokens, all before them, the tenant, the adapter's digest and the RoPE factors.

    An adapter's name or slot would not do, since either can pass to other weights. With activated LoRA, a block that
    lies wholly before the adapter's start has the base's hash.
    """
    hashes = sequence.block_hashes
    while len(hashes) <= index:
        end = (len(hashes) + 1) * block_tokens
        parent = hashes[-1] if hashes else hashlib.sha256(f"{sequence.long_rope} {sequence.tenant}".encode()).digest()
        data = parent + sequence.tokens[end - block_tokens : end].tobytes()
        if sequence.adapter.digest and end > sequence.adapter_start:
            data += f"{sequence.adapter_start} {sequence.adapter.digest}".encode()
        hashes.append(hashlib.sha256(data).digest())
    return hashes[index]
