"""The scratch memory of the CPU back end, and the limits that bound it."""

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.lora_layout import CPU_VECTOR, LoRALayout
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.quantization import RUN

GRAPH_TOKENS = 64  # the largest step that gets a graph; in a larger one, Python's share of the time does not show
KEPT_GRAPHS = 64  # the most that are kept at once; one that is dropped is recorded again when needed
GRAPH_LAYER_BYTES = 10 << 10  # the most that the recorded launches of one layer take
LEVEL_TABLE_BYTES = 128  # the lookup table of a matrix in NF4 or FP4


def add_scratch(sizes: pb.Sizes, model_config: ModelConfig, layout: LoRALayout, item: int) -> None:
    """Adds this back end's needs to `sizes`. `item` is the bytes in an element of the model's dtype."""
    sizes.scratch_per_token = sizes.scratch_per_token * 4 // item  # activations are always float32
    sizes.scratch_fixed += KEPT_GRAPHS * model_config.num_hidden_layers * GRAPH_LAYER_BYTES
    sizes.scratch_fixed += (
        KEPT_GRAPHS * len(model_config.expert_layers) * GRAPH_LAYER_BYTES
    )  # they launch twice as much
    sizes.scratch_fixed += 4 * GRAPH_TOKENS * model_config.hidden_size  # the graphs' input
    sizes.scratch_fixed += packing_bytes(model_config, item)
    sizes.scratch_per_row_block += 4  # the kernels' own block table
    # Each LoRA slot has its tables, and there is at most one slot for each page. A toy model's pages are so small and
    # so many that most have no slot, hence the bound.
    tables = 4 * (3 * model_config.num_modules + model_config.num_affines + layout.max_pages(model_config))
    sizes.scratch_per_page = min(tables, sizes.page // 8)


def packing_bytes(model_config: ModelConfig, item: int) -> int:
    """The most that the weights grow by when they are repacked into the kernels' panels."""

    def extra(inputs: int, outputs: int) -> int:
        width = inputs + -inputs % RUN
        padding = item * ((outputs + -outputs % CPU_VECTOR) * width - outputs * inputs)
        indexes = 4 * width + 4 * width // RUN  # the order of the inputs, and where each group ends
        bias = (4 - item) * outputs  # it is widened to float32
        return padding + indexes + bias + LEVEL_TABLE_BYTES

    projections = sum(extra(*shape) for layer in model_config.projection_shapes for shape in layer)
    for own in model_config.expert_modules.values():
        projections += extra(len(own.inputs), own.num_experts * (len(own.outputs) + -len(own.outputs) % CPU_VECTOR))
    return projections + extra(model_config.hidden_size, len(model_config.vocab_range))
