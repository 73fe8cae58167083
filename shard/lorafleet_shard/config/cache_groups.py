"""Divides the layers into KV cache groups, so that layers with a sliding window can give their old blocks back.

The layers of a group have the same window, and share a block table. All groups take their blocks from one pool, so what
a window frees can serve any layer (a hybrid KV cache, as in vLLM). That needs blocks of one size. A block therefore
holds its tokens for as many of a group's layers as fit, one layer after another, and the rest of it is padding.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from lorafleet_shard.config.model import ModelConfig

MAX_GROUPS = 8  # more could save padding, but each group adds to the scheduler's work for every block


class CacheGroup(NamedTuple):
    """Layers that share a block table."""

    window: int  # how many of the latest positions they keep; 0 for all
    layers: list[int]


def group_layers(model_config: ModelConfig) -> list[CacheGroup]:
    """The groups with the least padding, which are the same for every shard. There are none if no layer slides."""
    shards = model_config.all_shards
    kinds = defaultdict(list)  # layers can share a group if they have the same window and, in each shard, width
    for layer, window in _kept_windows(model_config).items():
        kinds[window, tuple(key_width(shard, layer) for shard in shards)].append(layer)
    if not any(window for window, _ in kinds):
        return []

    def fill_blocks_of(width: int) -> list[CacheGroup]:
        groups = []
        for (window, widths), layers in sorted(kinds.items()):
            size = max(1, width // max(widths))
            groups += [CacheGroup(window, layers[first : first + size]) for first in range(0, len(layers), size)]
        return groups

    def cost(groups: list[CacheGroup]) -> tuple[int, int, int]:
        # A token takes room in every group while it is recent, and later only in those with full attention.
        shares = len(groups) + sum(not group.window for group in groups)
        return max(len(groups), MAX_GROUPS), shares * max(block_width(shard, groups) for shard in shards), len(groups)

    candidates = {max(widths) * (i + 1) for (_, widths), layers in kinds.items() for i in range(len(layers))}
    return min(map(fill_blocks_of, sorted(candidates)), key=cost)


def key_width(model_config: ModelConfig, layer: int) -> int:
    """The elements of one token's keys in the layer's own KV cache, if it has one. The values take as many."""
    spec = model_config.layers[layer].kv_cache_spec
    return spec.num_kv_heads * spec.head_dim


def block_width(model_config: ModelConfig, groups: list[CacheGroup]) -> int:
    """The elements that a block has for one token's keys.

    It is a multiple of every layer's `key_width`, so that kernels can see the pool as a cache of that layer alone.
    """
    widths = [key_width(model_config, group.layers[0]) for group in groups]
    fullest = max(width * len(group.layers) for width, group in zip(widths, groups, strict=True))
    return fullest + -fullest % math.lcm(*widths)


def _kept_windows(model_config: ModelConfig) -> dict[int, int]:
    """For each layer with a KV cache of its own, how far back any layer reads that cache; 0 for all the way."""
    reach: dict[int, int] = defaultdict(int)
    for index, layer in enumerate(model_config.layers):
        owner = index if layer.kv_source is None else layer.kv_source
        if key_width(model_config, owner):
            reach[owner] = max(reach[owner], layer.sliding_window or model_config.max_model_len)
    return {layer: window if window < model_config.max_model_len else 0 for layer, window in reach.items()}
