"""The scratch memory of the Triton back end, and the limits that bound it."""

from lorafleet_proto import MAX_RANK
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.adapters.layout import Layout
from lorafleet_shard.models.description import Description

GRAPH_TOKENS = 512
SHRINK_SPLITS = 8
GRAPH_BYTES = 512 << 20  # what the driver keeps for graphs and kernels, out of PyTorch's sight

# Attention is split until each multiprocessor has this many programs.
DECODE_PROGRAMS = 8
PREFILL_PROGRAMS = 2
MAX_MULTIPROCESSORS = 192  # a larger GPU is planned for as if it had this many
MAX_QUERY_ROWS = 128  # of a prefill program, unless one token's group of query heads is larger
PARTIAL_TAIL = 16  # a split's result is a head's sums, then its top score and total, padded to stay aligned


def add_scratch(sizes: pb.Sizes, model: Description, layout: Layout, item: int, device: str) -> None:
    """`item` is the bytes in an element of the model's dtype."""
    sizes.scratch_per_token += 4 * 3 * MAX_RANK
    # A slot's tables; there is at most one slot for each page.
    sizes.scratch_per_page = 4 * (3 * model.modules + model.sites + layout.most_pages(model))
    sizes.scratch_fixed += partial_bytes(model)
    if device == "cuda":  # graphs have a pool of their own
        sizes.scratch_fixed += GRAPH_BYTES + partial_bytes(model)
        sizes.scratch_fixed += GRAPH_TOKENS * (sizes.scratch_per_token + SHRINK_SPLITS * 12 * MAX_RANK)


def partial_bytes(model: Description) -> int:
    """The most that split attention writes in one layer: a float32 result for each query row of each program."""
    group = model.heads // model.kv_heads
    rows = MAX_MULTIPROCESSORS * (DECODE_PROGRAMS * group + PREFILL_PROGRAMS * max(group, MAX_QUERY_ROWS))
    padded_head = max(16, 1 << (model.head_size - 1).bit_length())
    return 4 * rows * (padded_head + PARTIAL_TAIL)
