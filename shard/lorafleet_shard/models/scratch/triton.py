"""The scratch memory of the Triton back end, and the limits that bound it."""

from lorafleet_proto import MAX_RANK
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.adapters.layout import Layout
from lorafleet_shard.models.description import Description

GRAPH_TOKENS = 512
SHRINK_SPLITS = 8
GRAPH_BYTES = 512 << 20  # what the driver keeps for graphs and kernels, out of PyTorch's sight


def add_scratch(sizes: pb.Sizes, model: Description, layout: Layout, item: int, device: str) -> None:
    """`item` is the bytes in an element of the model's dtype."""
    sizes.scratch_per_token += 4 * 3 * MAX_RANK
    # A slot's tables; there is at most one slot for each page.
    sizes.scratch_per_page = 4 * (3 * model.modules + model.sites + layout.most_pages(model))
    if device == "cuda":
        sizes.scratch_fixed += GRAPH_BYTES + GRAPH_TOKENS * (sizes.scratch_per_token + SHRINK_SPLITS * 12 * MAX_RANK)
