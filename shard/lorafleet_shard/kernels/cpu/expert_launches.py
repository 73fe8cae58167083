"""The launches of the CPU's kernels for a mixture of experts. `source.experts` explains pairs, blocks and spans."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lorafleet_proto import MAX_RANK
from lorafleet_shard.config.experts import Activation, ExpertsConfig
from lorafleet_shard.kernels import ExpertLinear, Experts, LinearOutput
from lorafleet_shard.kernels.cpu import library, target
from lorafleet_shard.kernels.cpu.buffers import ActivationBuffers
from lorafleet_shard.kernels.cpu.matmul import JOBS_PER_THREAD, PanelMatmul
from lorafleet_shard.kernels.cpu.plan import SPAN_TOKENS, Plan
from lorafleet_shard.kernels.cpu.thread_pool import ThreadPool
from lorafleet_shard.kernels.workspace import Workspace

BLOCK_ROWS = SPAN_TOKENS
LIST_WORDS = 5  # for each pair. A work list has a count, and at most an entry of four words for each pair
GROUPED_KERNELS = {"matmul.matmul": "experts.matmul", "quantized.matmul": "experts.quantized_matmul"}


class Routing(NamedTuple):
    """What the router has chosen in one layer. Each tensor has a row for each pair."""

    weights: Tensor
    pair_rows: Tensor
    row_tokens: Tensor
    blocks: Tensor
    spans: Tensor


class CpuExperts:
    """`Kernels.experts` for a CPU. A kernel is loaded when it is first launched, which is during warm-up."""

    def __init__(self, workspace: Workspace, plan: Plan, thread_pool: ThreadPool, buffers: ActivationBuffers) -> None:
        self._workspace = workspace
        self._plan = plan
        self._thread_pool = thread_pool
        self._buffers = buffers

    def run(
        self, x: Tensor, logits: LinearOutput, experts: Experts, shared: LinearOutput | None, gate: LinearOutput | None
    ) -> Tensor:
        config = experts.config
        tokens, size = x.shape
        routing = self._route(logits.y, experts)
        pairs = len(routing.weights)
        y = self._empty(pairs, size)
        self._launch_by_rows("experts.gather_rows", pairs, x, y, routing.row_tokens, pairs, size)
        y = self._linear(y, experts.gate_up_proj, routing, config)
        y = self._activate(y, config, experts.gate_up_proj.outputs)
        y = self._linear(y, experts.down_proj, routing, config)
        out = self._buffers.empty(tokens, size)
        self._launch_by_rows(
            "experts.combine", tokens,
            y, out, routing.pair_rows, routing.weights, tokens, size, config.router.top_k,
            shared.y if shared else None, gate.y if gate else None,
        )  # fmt: skip
        return out

    def _route(self, logits: Tensor, experts: Experts) -> Routing:
        router = experts.config.router
        tokens, num_experts = logits.shape
        pairs = tokens * router.top_k
        weights = self._empty(pairs, 1)
        expert_ids, pair_rows, row_tokens, blocks, spans = (
            self._empty(pairs, words).view(torch.int32) for words in (1, 1, 1, LIST_WORDS, LIST_WORDS)
        )
        self._launch_by_rows(
            "experts.route", tokens,
            logits, expert_ids, weights, tokens, num_experts, router.top_k,
            router.sigmoid, router.normalize, router.scale, router.num_groups, router.top_groups,
            experts.choice_bias, experts.expert_scales,
        )  # fmt: skip
        self._thread_pool.launch(
            library.load("experts.sort_pairs"), 1,
            expert_ids, pair_rows, row_tokens, blocks, spans,
            pairs, num_experts, router.top_k, BLOCK_ROWS, self._plan.lora_slots,
        )  # fmt: skip
        return Routing(weights=weights, pair_rows=pair_rows, row_tokens=row_tokens, blocks=blocks, spans=spans)

    def _linear(self, x: Tensor, linear: ExpertLinear, routing: Routing, config: ExpertsConfig) -> Tensor:
        """From (pairs, inputs) to (pairs, outputs), each row with its own expert and adapter."""
        matmul = linear.matmul
        assert isinstance(matmul, PanelMatmul)
        panels = matmul.panels
        pairs = len(x)
        outputs = linear.projections * linear.outputs
        y = self._empty(pairs, outputs)
        ordered = matmul.order_inputs(self._thread_pool, x, self._empty)
        most_experts = min(pairs, config.num_experts)
        most_blocks = min(pairs, most_experts + pairs // BLOCK_ROWS)
        wanted_jobs = math.ceil(self._thread_pool.size * JOBS_PER_THREAD / config.router.top_k)  # if all tokens agree
        jobs_per_block = min(wanted_jobs, math.ceil(outputs / target.current().panel))
        self._thread_pool.launch(
            library.load(GROUPED_KERNELS[panels.kernel.name], panels.kernel.dtype), most_blocks * jobs_per_block,
            ordered, y, routing.blocks, jobs_per_block, panels.width, outputs, linear.expert_rows,
            panels.weights, matmul.bias, *panels.decoding,
        )  # fmt: skip
        self._add_lora(x, y, linear, routing)
        return y

    def _add_lora(self, x: Tensor, y: Tensor, linear: ExpertLinear, routing: Routing) -> None:
        kernel = library.load("experts.add_lora", self._workspace.device.dtype_name)
        if not self._plan.span_count:
            return
        pool = self._workspace.pool
        page_shift = pool.layout.page_tiles.bit_length() - 1
        self._thread_pool.launch(
            kernel, min(len(x), self._thread_pool.size * JOBS_PER_THREAD),
            x, y, routing.spans, x.shape[1], linear.outputs, linear.first_module, linear.projections,
            BLOCK_ROWS, MAX_RANK, pool.pages, pool.page_table, pool.page_table.stride(0), page_shift,
            pool.layout.width, pool.module_table, self._workspace.model_config.num_modules,
        )  # fmt: skip

    def _activate(self, y: Tensor, config: ExpertsConfig, size: int) -> Tensor:
        pairs = len(y)
        if config.activation == Activation.RELU_SQUARED:
            self._launch_by_rows("pointwise.squared_relu", pairs, y, pairs, size)
            return y
        out = self._empty(pairs, size)
        if config.activation == Activation.CLAMPED:
            self._launch_by_rows("experts.activate_clamped", pairs, y, out, pairs, size, config.alpha, config.limit)
        else:
            self._launch_by_rows("pointwise.activate", pairs, y, out, pairs, size, config.activation == Activation.GELU)
        return out

    def _empty(self, pairs: int, width: int) -> Tensor:
        """(pairs, width). The buffers are sized by tokens, so a token's pairs are asked for as one wide row."""
        tokens = self._plan.tokens
        return self._buffers.empty(tokens, pairs // tokens * width).view(pairs, width)

    def _launch_by_rows(self, kernel: str, rows: int, *arguments: Tensor | float | None) -> None:
        jobs = min(rows, self._thread_pool.size * JOBS_PER_THREAD)
        self._thread_pool.launch(library.load(kernel), jobs, *arguments)
