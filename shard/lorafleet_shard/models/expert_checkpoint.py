"""Reads routed experts from a checkpoint, in any of three forms, into the one matrix that the kernels multiply by.

stacked    `experts.gate_up_proj` and `experts.down_proj` each hold all experts, as Transformers has them in memory
MXFP4      the same, with `_blocks` and `_scales` in the place of each
separate   `experts.0.gate_proj.weight` and so on, which may be quantised as any other projection is
"""

from itertools import product

import torch
from torch import Tensor

from lorafleet_shard.config.experts import GATE, ROW_ALIGNMENT, ExpertsConfig, StackedProjection
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.errors import ModelError
from lorafleet_shard.kernels import ExpertLinear
from lorafleet_shard.models.block_weights import BlockWeights
from lorafleet_shard.models.checkpoint import Checkpoint
from lorafleet_shard.quantization.formats import StoredTensors, mxfp4, quantize
from lorafleet_shard.quantization.weight import QuantizedWeight, concatenate


def load_expert_linear(weights: BlockWeights, experts: ExpertsConfig, stack: str) -> ExpertLinear:
    """This shard's part of one of `experts.stacks`."""
    model_config = weights.config
    context = model_config.block_context(weights.layer)
    by_name = experts.stacked_projections(context)
    projections = [by_name[name] for name in experts.stacks[stack]]
    outputs = len(projections[0].outputs)
    padding = -len(projections) * outputs % ROW_ALIGNMENT
    parts = []
    for expert in range(experts.num_experts):
        parts += [
            _read_matrix(weights.checkpoint, model_config, stack, projection, expert) for projection in projections
        ]
        parts += [parts[-1][:1]] * padding  # the outputs of these rows are never stored
    bias = None
    if experts.adds_bias(stack, context):
        stored = weights.tensor(f"{experts.module}.{stack}_bias")
        pieces = [stored[:, _as_slice(_rows_in_stack(experts, stack, projection))] for projection in projections]
        bias = torch.cat([*pieces, stored.new_zeros(len(stored), padding)], 1).flatten()
    return ExpertLinear(
        matmul=weights.linear_method(_join(parts, projections[0].module), bias),
        first_module=model_config.expert_module_id(weights.layer, projections[0].name),
        projections=len(projections),
        outputs=outputs,
        expert_rows=len(projections) * outputs + padding,
    )


def read_dense_stack(checkpoint: Checkpoint, model_config: ModelConfig, layer: int, stack: str) -> Tensor:
    """A whole stack as Transformers has it in memory, dequantised, in float32 on the CPU."""
    experts = model_config.expert_layers[layer]
    by_name = experts.stacked_projections(model_config.block_context(layer))
    dense = torch.zeros(experts.num_experts, *experts.matrix_shape(stack, model_config.hidden_size))
    for expert, name in product(range(experts.num_experts), experts.stacks[stack]):
        matrix = _read_matrix(checkpoint, model_config, stack, by_name[name], expert)
        rows = dense[expert, _as_slice(_rows_in_stack(experts, stack, by_name[name]))]
        if isinstance(matrix, Tensor):
            rows.copy_(matrix)
        elif matrix.input_order is None:
            rows.copy_(matrix.dequantize())
        else:  # the columns of padding are zeros, so adding them does no harm
            rows.index_add_(1, matrix.input_order, matrix.dequantize())
    return dense.mT if experts.transposed else dense


def _read_matrix(
    checkpoint: Checkpoint, model_config: ModelConfig, stack: str, projection: StackedProjection, expert: int
) -> Tensor | QuantizedWeight:
    """This shard's (outputs, inputs) of one projection of one expert."""
    experts = model_config.expert_layers[projection.layer]
    own_module = f"model.{projection.of_expert(expert)}"
    if checkpoint.expects(f"{own_module}.weight"):
        return checkpoint.matrix(f"{own_module}.weight", projection.outputs, projection.inputs)

    name = f"model.{projection.module}.{stack}"
    shape = experts.matrix_shape(stack, model_config.hidden_size)
    rows = _rows_in_stack(experts, stack, projection)
    if checkpoint.expects(f"{name}_blocks"):
        tensors = {part: checkpoint.stored(f"{name}_{part}")[expert] for part in ("blocks", "scales")}
        reader = mxfp4(StoredTensors(name, tensors, shape, checkpoint.device))
    else:
        matrix = checkpoint.stored(name)[expert]
        is_square = shape[0] == shape[1]
        if matrix.shape != shape or (is_square and experts.transposed):
            matrix = matrix.T
        quant_config = model_config.quant_config
        scheme = quant_config.scheme(own_module) if quant_config else None
        if scheme is None or scheme.format != "dense":
            return checkpoint.to_device(matrix[_as_slice(rows), _as_slice(projection.inputs)])
        reader = quantize(StoredTensors(name, {"weight": matrix.contiguous()}, shape, checkpoint.device), scheme)
    return reader.quantized(range(rows.start, rows[-1] + 1), projection.inputs)[:: rows.step]


def _rows_in_stack(experts: ExpertsConfig, stack: str, projection: StackedProjection) -> range:
    """Which of an expert's outputs in a stack are those that this shard holds of the projection."""
    size = experts.intermediate_size
    own = _as_slice(projection.outputs)
    if len(experts.stacks[stack]) == 1:
        return projection.outputs
    if experts.interleaved:
        return range(0 if projection.name == GATE else 1, 2 * size, 2)[own]
    return range(0 if projection.name == GATE else size, 2 * size)[own]


def _join(parts: list[Tensor | QuantizedWeight], module: str) -> Tensor | QuantizedWeight:
    dense = [part for part in parts if isinstance(part, Tensor)]
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    if not quantized:
        return torch.cat(dense)
    if dense or not all(map(quantized[0].can_concatenate, quantized)):
        raise ModelError(
            f"the experts of {module} are not all quantised alike, as with act-order (desc_act), which is not "
            "supported for experts; serve a checkpoint that was quantised without it"
        )
    return concatenate(quantized)


def _as_slice(indexes: range) -> slice:
    return slice(indexes.start, indexes.stop, indexes.step)
