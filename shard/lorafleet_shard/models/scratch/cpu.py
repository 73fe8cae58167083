"""The scratch memory of the CPU back end, and the limits that bound it."""

from lorafleet_proto import MAX_RANK
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.adapters.layout import Layout
from lorafleet_shard.models.description import Description

CPU_QUERY_TILE = 128  # prompt tokens that attend at once
CPU_INDEX_SHARE = 8  # the CPU's index of adapter rows takes at most 1/8 of the pool's size


def add_scratch(sizes: pb.Sizes, model: Description, layout: Layout, item: int) -> None:
    """`item` is the bytes in an element of the model's dtype."""
    kv = 2 * model.kv_heads * model.head_size
    sizes.scratch_fixed += item * MAX_RANK * max(sum(shape) for shape in model.shapes)
    sizes.scratch_per_position += 2 * item * kv + 6 * CPU_QUERY_TILE  # gathered keys and values; the mask
    if model.attention_cap:  # one head's scores, and their softmax
        sizes.scratch_per_position += 10 * CPU_QUERY_TILE
    sizes.scratch_per_row_block += 16 * (8 + item) * len(set(model.windows))
    sizes.scratch_per_page = sizes.page // CPU_INDEX_SHARE
