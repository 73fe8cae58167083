"""The scratch memory of the CPU back end, and the limits that bound it."""

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.lora_layout import CPU_VECTOR, LoRALayout
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.quantization import RUN

GRAPH_TOKENS = 64  # a larger step takes so long that Python's part in it does not show
KEPT_GRAPHS = 64
GRAPH_LAYER_BYTES = 10 << 10  # the launches of one layer, at most
LEVEL_TABLE_BYTES = 128


def add_scratch(sizes: pb.Sizes, model_config: ModelConfig, layout: LoRALayout, item: int) -> None:
    """`item` is the bytes in an element of the model's dtype."""
    sizes.scratch_per_token = sizes.scratch_per_token * 4 // item  # activations are float32
    sizes.scratch_fixed += (
        KEPT_GRAPHS * model_config.layers * GRAPH_LAYER_BYTES + 4 * GRAPH_TOKENS * model_config.hidden
    )
    sizes.scratch_fixed += packing_bytes(model_config, item)
    sizes.scratch_per_row_block += 4  # the kernels' own block table
    # A slot's tables; there is at most one slot for each page. A toy model's pages are so small and so many that most
    # have no slot, hence the bound.
    tables = 4 * (3 * model_config.modules + model_config.affines + layout.max_pages(model_config))
    sizes.scratch_per_page = min(tables, sizes.page // 8)


def packing_bytes(model_config: ModelConfig, item: int) -> int:
    """The most that the kernels' panels take beyond the weights themselves."""

    def extra(inputs: int, outputs: int) -> int:
        width = inputs + -inputs % RUN
        filler = item * ((outputs + -outputs % CPU_VECTOR) * width - outputs * inputs)
        indexes = 4 * width + 4 * width // RUN  # the order of the inputs, and where each group ends
        return filler + indexes + (4 - item) * outputs + LEVEL_TABLE_BYTES  # a bias is float32

    return model_config.layers * sum(extra(*shape) for shape in model_config.shapes) + extra(
        model_config.hidden, len(model_config.share.vocab)
    )
