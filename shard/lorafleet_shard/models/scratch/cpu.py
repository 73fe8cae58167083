"""The scratch memory of the CPU back end, and the limits that bound it."""

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.adapters.layout import Layout
from lorafleet_shard.models.description import Description

GRAPH_TOKENS = 64  # a larger step takes so long that Python's part in it does not show
KEPT_GRAPHS = 64
GRAPH_LAYER_BYTES = 10 << 10  # the launches of one layer, at most


def add_scratch(sizes: pb.Sizes, model: Description, layout: Layout, item: int) -> None:
    """`item` is the bytes in an element of the model's dtype."""
    sizes.scratch_per_token = sizes.scratch_per_token * 4 // item  # activations are float32
    sizes.scratch_fixed += KEPT_GRAPHS * model.layers * GRAPH_LAYER_BYTES + 4 * GRAPH_TOKENS * model.hidden
    sizes.scratch_per_row_block += 4  # the kernels' own block table
    # A slot's tables; there is at most one slot for each page. A toy model's pages are so small and so many that most
    # have no slot, hence the bound.
    tables = 4 * (3 * model.modules + model.sites + layout.most_pages(model))
    sizes.scratch_per_page = min(tables, sizes.page // 8)
