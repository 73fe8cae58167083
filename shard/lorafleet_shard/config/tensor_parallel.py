"""Which heads, MLP columns and vocabulary rows each shard of a group has. Nothing needs to divide evenly.

The kernels want the same number of query heads for each KV head of a shard. So a shard has either several KV heads
with all their query heads, or a copy of one KV head with some of them.
"""

from itertools import pairwise
from typing import NamedTuple

from lorafleet_shard.errors import ModelError

# Columns go in runs of the first of these that gives each shard several: whole tiles and quantisation groups.
RUNS = (128, 64, 32, 16, 8, 1)
LEAST_RUNS = 4


class Share(NamedTuple):
    heads: range
    kv_heads: range
    ffn: range
    vocab: range


def share_out(heads: int, kv_heads: int, ffn: int, vocab: int, shards: int) -> list[Share]:
    if shards > (most := min(heads, ffn, vocab)):
        raise ModelError(
            f"{shards} shards are too many for a model with {heads} query heads; --num-shard {most} is the most"
        )
    group = heads // kv_heads
    if shards <= kv_heads:
        attention = [(range(kv.start * group, kv.stop * group), kv) for kv in divide(range(kv_heads), shards)]
    else:
        attention = [
            (queries, range(kv, kv + 1))
            for kv, owners in enumerate(divide(range(shards), kv_heads))
            for queries in divide(range(kv * group, (kv + 1) * group), len(owners))
        ]
    columns = in_runs(ffn, shards)
    rows = divide(range(vocab), shards)
    return [Share(*both, own, words) for both, own, words in zip(attention, columns, rows, strict=True)]


def in_runs(size: int, shards: int) -> list[range]:
    run = next((run for run in RUNS if size % run == 0 and size // run >= LEAST_RUNS * shards), 1)
    return [range(runs.start * run, runs.stop * run) for runs in divide(range(size // run), shards)]


def divide(items: range, parts: int) -> list[range]:
    """The first ones take what is left over."""
    size, more = divmod(len(items), parts)
    return [items[start:stop] for start, stop in pairwise(size * i + min(i, more) for i in range(parts + 1))]
