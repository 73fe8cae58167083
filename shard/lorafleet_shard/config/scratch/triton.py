"""The scratch memory of the Triton back end, and the limits that bound it."""

from lorafleet_proto import MAX_RANK
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.lora_layout import LoRALayout
from lorafleet_shard.config.model import ModelConfig

GRAPH_TOKENS = 2048
OVERLAP_TOKENS = 512  # up to this, a graph runs LoRA beside the base products; above it, in line
GRAPH_BYTES = 512 << 20  # what the driver keeps for graphs and kernels, out of PyTorch's sight
MAX_MULTIPROCESSORS = 192  # a larger GPU is planned for as if it had this many

SHRINK_SPLITS = 8  # the most
SHRINK_PROGRAMS = 256  # in line, `shrink` is split until it has this many, or two for each multiprocessor
IN_LINE_SPAN_ROWS = 32
SHRINK_BYTES = 4 * 3 * MAX_RANK  # what `shrink` writes for one split of one token

# Attention is split until each multiprocessor has this many programs.
DECODE_PROGRAMS = 8
PREFILL_PROGRAMS = 2
MAX_QUERY_ROWS = 128  # of a prefill program, unless one token's group of query heads is larger
PARTIAL_TAIL = 16  # a split's result is a head's sums, then its top score and total, padded to stay aligned


def add_scratch(sizes: pb.Sizes, model_config: ModelConfig, layout: LoRALayout, item: int, device: str) -> None:
    """`item` is the bytes in an element of the model's dtype."""
    sizes.scratch_per_token += SHRINK_BYTES
    # A slot's tables; there is at most one slot for each page.
    sizes.scratch_per_page = 4 * (3 * model_config.modules + model_config.affines + layout.max_pages(model_config))
    sizes.scratch_fixed += partial_bytes(model_config) + split_shrink_bytes(model_config, layout)
    if device == "cuda":
        sizes.scratch_fixed += GRAPH_BYTES + graph_pool_bytes(model_config, layout, item)


def graph_pool_bytes(model_config: ModelConfig, layout: LoRALayout, item: int) -> int:
    """The graphs share one pool, which eager steps cannot use. The largest fills it, and writes no separate deltas."""
    if model_config.transformers_info:  # a Transformers class gets no graphs
        return 0
    qkv = (model_config.heads + 2 * model_config.kv_heads) * model_config.head_size
    per_token = item * (5 * model_config.hidden + qkv + 3 * model_config.ffn) + SHRINK_BYTES
    return GRAPH_TOKENS * per_token + partial_bytes(model_config) + split_shrink_bytes(model_config, layout)


def split_shrink_bytes(model_config: ModelConfig, layout: LoRALayout) -> int:
    """The most that a `shrink` writes where it is split. Where it is not, that is counted for each token."""
    splits = min(SHRINK_SPLITS, max(layout.columns(inputs) for inputs, _ in model_config.shapes))
    in_line = SHRINK_PROGRAMS * IN_LINE_SPAN_ROWS
    return SHRINK_BYTES * max(in_line, OVERLAP_TOKENS * splits) if splits > 1 else 0


def partial_bytes(model_config: ModelConfig) -> int:
    """The most that split attention writes in one layer: a float32 result for each query row of each program."""
    group = model_config.heads // model_config.kv_heads
    rows = MAX_MULTIPROCESSORS * (DECODE_PROGRAMS * group + PREFILL_PROGRAMS * max(group, MAX_QUERY_ROWS))
    padded_head = max(16, 1 << (model_config.head_size - 1).bit_length())
    return 4 * rows * (padded_head + PARTIAL_TAIL)
