"""Tensor parallelism: which heads and MLP columns of a layer each shard holds. Nothing needs to divide evenly.

The kernels need the same number of query heads for each KV head of a shard. So a shard holds either several KV heads
with all their query heads, or a copy of one KV head with some of its query heads.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

# Columns are dealt out in multiples of the first of these that leaves each shard MIN_UNITS of them. That keeps the
# kernels' tiles and the quantisation groups whole.
ALIGNMENTS = (128, 64, 32, 16, 8, 1)
MIN_UNITS = 4


class LayerPartition(NamedTuple):
    """What one shard holds of a layer, by the numbers that these have in the whole model."""

    heads: range
    kv_heads: range
    intermediate: range  # the MLP's columns


@cache
def partition_layer(
    num_heads: int, num_kv_heads: int, intermediate_size: int, num_shards: int
) -> tuple[LayerPartition, ...]:
    """Each shard's partition. A layer that has heads or MLP columns must have at least one for each shard."""

    def query_heads(kv_heads: range) -> range:
        queries_per_kv = num_heads // num_kv_heads
        return range(kv_heads.start * queries_per_kv, kv_heads.stop * queries_per_kv)

    attention = []  # each shard's query heads and KV heads
    if not num_heads:
        attention = [(range(0), range(0))] * num_shards
    elif num_shards <= num_kv_heads:
        for kv_heads in divide(range(num_kv_heads), num_shards):
            attention.append((query_heads(kv_heads), kv_heads))
    else:
        for kv_head, owners in enumerate(divide(range(num_shards), num_kv_heads)):
            kv_heads = range(kv_head, kv_head + 1)
            attention += [(heads, kv_heads) for heads in divide(query_heads(kv_heads), len(owners))]
    columns = divide_aligned(intermediate_size, num_shards)
    return tuple(
        LayerPartition(heads, kv_heads, intermediate)
        for (heads, kv_heads), intermediate in zip(attention, columns, strict=True)
    )


def divide_aligned(size: int, num_shards: int) -> list[range]:
    """Divides `size` columns among the shards, with edges as well aligned as `ALIGNMENTS` allows."""
    fitting = (unit for unit in ALIGNMENTS if size % unit == 0 and size // unit >= MIN_UNITS * num_shards)
    unit = next(fitting, 1)
    return [range(units.start * unit, units.stop * unit) for units in divide(range(size // unit), num_shards)]


def divide(items: range, parts: int) -> list[range]:
    """Divides the items into consecutive parts. The first parts each take one of those that are left over."""
    size, left_over = divmod(len(items), parts)
    edges = (size * part + min(part, left_over) for part in range(parts + 1))
    return [items[start:stop] for start, stop in pairwise(edges)]
