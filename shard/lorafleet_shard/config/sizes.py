"""The bytes that a model needs, from its description alone. On a GPU, the probe corrects the scratch."""

import math
from collections.abc import Iterator
from itertools import product

from lorafleet_proto import MAX_ADDED_TOKENS, MAX_TOP_LOGPROBS
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.lora_layout import choose_lora_layout
from lorafleet_shard.config.model import ModelConfig, WeightSlice
from lorafleet_shard.config.quantization import QuantScheme
from lorafleet_shard.config.quantized_sizes import matmul_scratch, packed_bytes
from lorafleet_shard.config.scratch import cpu as cpu_scratch
from lorafleet_shard.config.scratch import triton as triton_scratch

BLOCK_TOKENS = 16
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

# Work whose temporaries would otherwise grow with the batch is done in slices of these sizes.
SAMPLING_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 24}  # logits
TORCH_SAMPLING_BYTES = 48  # for each logit of a slice, at worst: typical-p sorts them, with indices
TRITON_SAMPLING_BYTES = 16  # only penalties and logprobs copy the logits
SCORE_BYTES = 12 + 12 * MAX_TOP_LOGPROBS  # of a prompt token whose logprobs are asked for

GPU_SHARE = 0.92
CPU_SHARE = 0.8
CPU_HEADROOM = 2 << 30


def shard_info(model_config: ModelConfig, dtype: str, device: str, triton: bool, free_memory: int) -> pb.InfoReply:
    """All that the router needs to make a budget."""
    packed = f" with {model_config.quant_config.default_scheme.kind} weights" if model_config.quant_config else ""
    needs = sizes(model_config, dtype, device, triton)
    if device == "cuda":
        rows = 256
        prefill_tokens = 8192
        limit = int(GPU_SHARE * free_memory)
    else:
        rows, prefill_tokens = (8, 32) if triton else (64, 512)
        # A CPU's memory is shared with everything else, so take only what a model of this size can use.
        limit = min(int(CPU_SHARE * free_memory), needs.weights * 3 // 2 + CPU_HEADROOM)
    return pb.InfoReply(
        summary=f"{model_config.family}, {model_config.layers} layers, {dtype}{packed}",
        vocab_size=model_config.vocab,
        context=model_config.context,
        block_tokens=BLOCK_TOKENS,
        default_rows=rows,
        default_prefill_tokens=prefill_tokens,
        default_memory_limit=limit,
        free_memory=free_memory,
        sizes=needs,
        dtype=dtype,
        device=device,
    )


def auto_dtype(model_config: ModelConfig, device: str) -> str:
    """bfloat16 is several times slower than float32 on the many CPUs that lack it. Gemma overflows float16."""
    if device == "cpu":
        return "float32"
    return (
        "float16"
        if model_config.saved_dtype == "float16" and not model_config.family.startswith("gemma")
        else "bfloat16"
    )


def sizes(model_config: ModelConfig, dtype: str, device: str, triton: bool) -> pb.Sizes:
    item = ITEM_BYTES[dtype]
    layout = choose_lora_layout(model_config, triton)
    kv = 2 * model_config.kv_heads * model_config.head_size
    qkv = kv + model_config.heads * model_config.head_size
    cos_sin_cache = 4 * model_config.head_size * (2 if model_config.window_rope else 1)
    sampling_bytes = TRITON_SAMPLING_BYTES if triton else TORCH_SAMPLING_BYTES
    result = pb.Sizes(
        weights=_weights(model_config, dtype, triton),
        block=model_config.layers * BLOCK_TOKENS * kv * item,
        page=layout.page_elements * item,
        scratch_fixed=sampling_bytes * max(SAMPLING_ELEMENTS[device], model_config.vocab),
        scratch_per_token=item * (6 * model_config.hidden + 3 * qkv + 4 * model_config.ffn) + SCORE_BYTES,
        scratch_per_row=(item + 4) * (model_config.vocab + MAX_ADDED_TOKENS),
        scratch_per_position=cos_sin_cache + 48,  # the rest is for penalties over one row's tokens
        scratch_per_row_block=4 + 4 * BLOCK_TOKENS,  # the block table; tokens for penalties
    )
    products = {
        matmul_scratch(scheme, sum(model_config.shapes[part][1] for part in parts), cut.columns, inputs, item, triton)
        for parts, cut, inputs, scheme in _projections(model_config)
        if scheme
    }
    result.scratch_fixed += max((fixed for fixed, _ in products), default=0)
    result.scratch_per_token += max((per_token for _, per_token in products), default=0)
    if model_config.shards > 1:  # the logits as they arrive, before they are put side by side
        result.scratch_per_row += 2 * item * model_config.vocab
    if (
        model_config.transformers_info
    ):  # the class's own operators leave more temporaries, some in float32, and none shared out
        result.scratch_per_token += 4 * (4 * model_config.hidden + 2 * model_config.ffn)
    if triton:
        triton_scratch.add_scratch(result, model_config, layout, item, device)
    else:
        cpu_scratch.add_scratch(result, model_config, layout, item)
    return result


def _weights(model_config: ModelConfig, dtype: str, triton: bool) -> int:
    """A shard has its part of the projections and tables, and the whole of the rest."""
    item = ITEM_BYTES[dtype]
    table = len(model_config.share.vocab) * model_config.hidden
    # A CPU's packed head cannot double as the embedding.
    tables = 1 if model_config.tied and triton else 2
    if model_config.transformers_info:
        shapes = {name: list(shape) for name, shape in model_config.tensors().items()}
        for name, (dimension, part) in model_config.sharded_tensors().items():
            shapes[name][dimension] = len(part)
        return item * (sum(map(math.prod, shapes.values())) + (tables - 1) * table * model_config.tied)
    projections = sum(
        packed_bytes(scheme, len(rows), columns, inputs) if scheme else item * len(rows) * len(columns)
        for _, (_, rows, columns), inputs, scheme in _projections(model_config)
    )
    biased = [part for parts in model_config.biased if model_config.adds_bias(parts) for part in parts]
    biases = model_config.layers * sum(model_config.shapes[part][1] for part in biased)
    norms = sum(shape[0] for name, shape in model_config.tensors().items() if name.endswith("norm.weight"))
    return item * (tables * table + biases + norms) + projections


def _projections(model_config: ModelConfig) -> Iterator[tuple[range, WeightSlice, int, QuantScheme | None]]:
    """Each one's fused group, its cut, the whole matrix's inputs, and how it is packed."""
    found = model_config.quant_config
    for layer, parts in product(range(model_config.layers), model_config.fused):
        for part in parts:
            cut = model_config.cut(layer, part)
            yield parts, cut, model_config.whole.shapes[part][0], found.scheme(cut.module) if found else None
