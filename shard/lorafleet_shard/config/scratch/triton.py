"""The scratch memory of the Triton back end, and the limits that bound it."""

from lorafleet_proto import MAX_RANK
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.layer import AttentionShape
from lorafleet_shard.config.lora_layout import LoRALayout
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.tensors import block_elements

GRAPH_TOKENS = 2048  # the largest step that gets a CUDA graph
# Up to this many tokens, a graph runs the LoRA kernels on a second stream, so that they overlap the base matmuls.
# Above it they run in line, on the main stream.
OVERLAP_TOKENS = 512
GRAPH_BYTES = 512 << 20  # what the driver keeps for graphs and kernels, out of PyTorch's sight
MAX_MULTIPROCESSORS = 192  # a larger GPU is planned for as if it had this many

# LoRA's `shrink` kernel computes x @ A.T. To fill the GPU it may be split along its inputs (split-K).
SHRINK_SPLITS = 8  # the most splits
SHRINK_PROGRAMS = 256  # in line, it is split until it has this many programs, or two for each multiprocessor
IN_LINE_SPAN_ROWS = 32  # the tokens that one program takes, in line
SHRINK_BYTES = 4 * 3 * MAX_RANK  # what it writes for one split of one token: float32, for up to three projections

# Attention is split along the keys (flash-decoding) until each multiprocessor has this many programs.
DECODE_PROGRAMS = 8
PREFILL_PROGRAMS = 2
MAX_QUERY_ROWS = 128  # of a prefill program, unless one token has more query heads for a KV head
PARTIAL_TAIL = 16  # a split's result is a head's sums, then its top score and total, padded to stay aligned


def add_scratch(sizes: pb.Sizes, model_config: ModelConfig, layout: LoRALayout, item: int, device: str) -> None:
    """Adds this back end's needs to `sizes`. `item` is the bytes in an element of the model's dtype."""
    sizes.scratch_per_token += SHRINK_BYTES
    # Each LoRA slot has its tables, and there is at most one slot for each page.
    table_entries = 3 * model_config.num_modules + model_config.num_affines + layout.max_pages(model_config)
    sizes.scratch_per_page = 4 * table_entries
    sizes.scratch_fixed += partial_bytes(model_config) + split_shrink_bytes(model_config, layout)
    if device == "cuda":
        sizes.scratch_fixed += GRAPH_BYTES + graph_pool_bytes(model_config, layout, item)


def graph_pool_bytes(model_config: ModelConfig, layout: LoRALayout, item: int) -> int:
    """The memory pool that the CUDA graphs share, and that eager steps cannot use.

    The largest graph decides its size. That one runs LoRA in line, so it writes no separate deltas.
    """
    if model_config.transformers_info:  # a Transformers class gets no graphs
        return 0
    widest_qkv = max(layer.attention_shape.qkv_size for layer in model_config.layers)
    widest_mlp = max(layer.intermediate_size for layer in model_config.layers)
    per_token = item * (5 * model_config.hidden_size + widest_qkv + 3 * widest_mlp) + SHRINK_BYTES
    per_token += item * block_elements(model_config)
    return GRAPH_TOKENS * per_token + partial_bytes(model_config) + split_shrink_bytes(model_config, layout)


def split_shrink_bytes(model_config: ModelConfig, layout: LoRALayout) -> int:
    """The most that `shrink` writes where it is split. Where it is not, its output is counted for each token."""
    most_inputs = max(shape.inputs for layer in model_config.projection_shapes for shape in layer)
    splits = min(SHRINK_SPLITS, layout.columns(most_inputs))
    if splits == 1:
        return 0
    return SHRINK_BYTES * max(SHRINK_PROGRAMS * IN_LINE_SPAN_ROWS, OVERLAP_TOKENS * splits)


def partial_bytes(model_config: ModelConfig) -> int:
    """The most that split attention writes in any one layer: a float32 result for each query row of each program."""

    def in_layer(shape: AttentionShape) -> int:
        decode_rows = DECODE_PROGRAMS * shape.queries_per_kv
        prefill_rows = PREFILL_PROGRAMS * max(shape.queries_per_kv, MAX_QUERY_ROWS)
        padded_head_dim = max(16, 1 << (shape.head_dim - 1).bit_length())
        return 4 * MAX_MULTIPROCESSORS * (decode_rows + prefill_rows) * (padded_head_dim + PARTIAL_TAIL)

    return max(map(in_layer, model_config.attention_windows))
