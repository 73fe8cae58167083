"""The launches of the Triton kernels for a mixture of experts. Their grids depend only on the number of tokens."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from lorafleet_shard.config.experts import Activation, ExpertsConfig
from lorafleet_shard.kernels import ExpertLinear, Experts, LinearOutput
from lorafleet_shard.kernels.triton import experts as kernels
from lorafleet_shard.kernels.triton import pointwise, quantized
from lorafleet_shard.kernels.triton.matmul import GpuMatmul
from lorafleet_shard.kernels.triton.plan import Plan
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.quantization.weight import QuantizedWeight

# The rows in a block: few while the weights' bytes bound a step, and more once an average expert has over that many.
SMALL_BLOCK_ROWS = 16
LARGE_BLOCK_ROWS = 64
TILE_OUTPUTS = 64  # of one program of `grouped_matmul`
TILE_INPUT_BYTES = 128  # of each row, in one pass of its loop
SORT_TILE = 1024  # the pairs that `sort_pairs` reads at a time
POINTWISE_COLUMNS = 1024
LANES_PER_MULTIPROCESSOR = 4


class Routing(NamedTuple):
    """What the router has chosen in one layer. `experts` describes the tensors."""

    weights: Tensor
    pair_rows: Tensor
    row_tokens: Tensor
    counts: Tensor
    blocks: Tensor
    spans: Tensor
    block_rows: int


class TritonExperts:
    """`Kernels.experts` for a GPU."""

    def __init__(self, workspace: Workspace, plan: Plan, *, has_lora: bool) -> None:
        self._workspace = workspace
        self._plan = plan
        self._has_lora = has_lora

    def run(
        self, x: Tensor, logits: LinearOutput, experts: Experts, shared: LinearOutput | None, gate: LinearOutput | None
    ) -> Tensor:
        routing = self._route(logits, experts)
        y = self._linear(x, experts.gate_up_proj, routing, gather=True)
        y = _activate(y, experts.config, experts.gate_up_proj.outputs)
        y = self._linear(y, experts.down_proj, routing, gather=False)
        out = torch.empty_like(x)
        tokens, size = out.shape
        tile = min(POINTWISE_COLUMNS, triton.next_power_of_2(size))
        kernels.combine[tokens, triton.cdiv(size, tile)](
            y, out, routing.pair_rows, routing.weights, *(shared or (None, None)), *(gate or (None, None)),
            N=size, TOP_K=experts.config.router.top_k, TILE=tile,
        )  # fmt: skip
        return out

    def _route(self, logits: LinearOutput, experts: Experts) -> Routing:
        router = experts.config.router
        tokens, num_experts = logits.y.shape
        pairs = tokens * router.top_k
        block_rows = LARGE_BLOCK_ROWS if pairs > SMALL_BLOCK_ROWS * num_experts else SMALL_BLOCK_ROWS
        most_blocks = min(pairs, num_experts + pairs // block_rows)  # each expert may end in one that is not full

        def indexes(*shape: int) -> Tensor:
            return logits.y.new_empty(shape, dtype=torch.int32)

        expert_ids = indexes(pairs)
        routing = Routing(
            weights=logits.y.new_empty(pairs, dtype=torch.float32),
            pair_rows=indexes(pairs),
            row_tokens=indexes(pairs),
            counts=indexes(2),
            blocks=indexes(most_blocks, kernels.BLOCK_WORDS.value),
            spans=indexes(pairs, kernels.SPAN_WORDS.value),
            block_rows=block_rows,
        )
        kernels.route[(tokens,)](
            logits.y, logits.delta, expert_ids, routing.weights, routing.counts,
            experts.choice_bias, experts.expert_scales, float(router.scale),
            EXPERTS=num_experts, PADDED_EXPERTS=triton.next_power_of_2(num_experts), TOP_K=router.top_k,
            SIGMOID=router.sigmoid, NORMALIZE=router.normalize, GROUPS=router.num_groups, TOP_GROUPS=router.top_groups,
            num_warps=1,
        )  # fmt: skip
        kernels.sort_pairs[(num_experts,)](
            expert_ids, routing.pair_rows, routing.row_tokens, routing.counts, routing.blocks, pairs, block_rows,
            TOP_K=router.top_k, TILE=SORT_TILE,
        )  # fmt: skip
        if self._has_lora:
            kernels.list_spans[most_blocks, block_rows // kernels.SPAN_ROWS.value](
                routing.row_tokens, routing.counts, routing.blocks, routing.spans, self._plan.lora_slots,
                self._workspace.pool.module_table, experts.gate_up_proj.first_module,
                PROJECTIONS=experts.gate_up_proj.projections + 1, MODULES=self._workspace.model_config.num_modules,
                num_warps=1,
            )  # fmt: skip
        return routing

    def _linear(self, x: Tensor, linear: ExpertLinear, routing: Routing, *, gather: bool) -> Tensor:
        """To (pairs, outputs), each row with its own expert and adapter. With `gather`, x has a row for each token."""
        matmul = linear.matmul
        assert isinstance(matmul, GpuMatmul)
        weight = matmul.weight
        outputs = linear.projections * linear.outputs
        y = x.new_empty(len(routing.weights), outputs)
        if isinstance(weight, QuantizedWeight):
            ordered = weight.order_inputs(x)
            weight_arguments = quantized.weight_arguments(weight)
        else:
            ordered = x
            weight_arguments = (weight, None, None, None, None, x.shape[1], 0, 0, 0)
        kernels.grouped_matmul[(len(routing.blocks) * triton.cdiv(outputs, TILE_OUTPUTS),)](
            ordered, y, matmul.bias, routing.row_tokens, routing.counts, routing.blocks, *weight_arguments,
            N=outputs, EXPERT_ROWS=linear.expert_rows, GATHER=gather,
            ROWS=routing.block_rows, TILE_N=TILE_OUTPUTS, TILE_K=TILE_INPUT_BYTES // x.itemsize,
        )  # fmt: skip
        if self._has_lora:
            self._add_lora(x, y, linear, routing, gather=gather)
        return y

    def _add_lora(self, x: Tensor, y: Tensor, linear: ExpertLinear, routing: Routing, *, gather: bool) -> None:
        pool = self._workspace.pool
        lanes = min(len(y), LANES_PER_MULTIPROCESSOR * self._workspace.device.multiprocessors)
        kernels.add_expert_lora[linear.projections, lanes](
            x, y, routing.row_tokens, routing.counts, routing.spans, self._plan.lora_slots,
            linear.first_module, pool.pages, pool.page_table, pool.module_table, pool.page_table.stride(0),
            K=x.shape[1], N=linear.outputs, PROJECTIONS=linear.projections, GATHER=gather,
            MODULES=self._workspace.model_config.num_modules, WIDTH=pool.layout.width,
            PAGE_TILES=pool.layout.page_tiles, num_warps=8, num_stages=1 if x.dtype == torch.float32 else 3,
        )  # fmt: skip


def _activate(y: Tensor, config: ExpertsConfig, size: int) -> Tensor:
    tile = min(POINTWISE_COLUMNS, triton.next_power_of_2(size))
    grid = (len(y), triton.cdiv(size, tile))
    if config.activation == Activation.RELU_SQUARED:
        pointwise.squared_relu[grid](y, None, N=size, TILE=tile)
        return y
    out = y.new_empty(len(y), size)
    if config.activation == Activation.CLAMPED:
        kernels.activate_clamped[grid](y, out, float(config.alpha), float(config.limit), N=size, TILE=tile)
    else:
        pointwise.activate[grid](y, None, out, N=size, TILE=tile, GELU=config.activation == Activation.GELU)
    return out
