"""Runs a step on the CPU. A small one is recorded as a graph, so that the next of its shape is a single call."""

from collections import OrderedDict

import torch
from torch import Tensor

from lorafleet_shard.config.scratch.cpu import GRAPH_TOKENS, KEPT_GRAPHS
from lorafleet_shard.kernels import Batch, Forward, Kernels, Tail
from lorafleet_shard.kernels.affine import Extended
from lorafleet_shard.kernels.cpu.buffers import Buffers
from lorafleet_shard.kernels.cpu.launches import CpuKernels
from lorafleet_shard.kernels.cpu.team import Graph, Team
from lorafleet_shard.kernels.workspace import Memory
from lorafleet_shard.segments import Ints


class CpuBackend:
    def __init__(self, forward: Forward, memory: Memory) -> None:
        capacity = memory.capacity
        self._forward = forward
        self._memory = memory
        self._team = Team()
        self._blocks = torch.zeros(capacity.rows, memory.row_blocks, dtype=torch.int32)
        self._buffers = Buffers(capacity.rows + capacity.prefill_tokens)
        self._kernels = CpuKernels(memory, self._blocks, self._team, self._buffers)
        self._tail_kernels = CpuKernels(memory, self._blocks, self._team, self._buffers)
        self._extended = {own: Extended(own, memory.model) for own in (self._kernels, self._tail_kernels)}
        self._hidden = torch.zeros(GRAPH_TOKENS, memory.model.hidden, dtype=torch.float32)  # every graph's input
        # By the plan's shape and whether the pass is extended: the graph, and where it leaves its result.
        self._graphs: OrderedDict[tuple[int, ...], tuple[Graph, Tensor]] = OrderedDict()

    def set_blocks(self, changes: Ints) -> None:
        rows, indexes, blocks = changes.T
        self._blocks.numpy()[rows, indexes] = blocks

    def run(self, x: Tensor, batch: Batch, wanted: Ints, eager: bool) -> Tensor:
        model = self._memory.model
        dtype = x.dtype
        is_extended = bool(self._memory.pool.has_sites[batch.slots].any())
        self._kernels.plan.fill(batch)
        if not model.survey:
            x = x.float()
        # A graph would leave out PyTorch's part: a class's operators, collectives, or an extended pass's head norms.
        uses_pytorch = model.survey or model.shards > 1 or (is_extended and model.qk_norm)
        if not (eager or uses_pytorch) and len(x) <= GRAPH_TOKENS:
            return self._run_graph(x, is_extended).index_select(0, torch.from_numpy(wanted)).to(dtype)
        tail = None
        if 0 < len(wanted) < len(x):
            self._tail_kernels.plan.fill_adapters(batch.slots[wanted])
            tail = Tail(torch.from_numpy(wanted), self._choose(self._tail_kernels, is_extended))
        hidden = self._forward(x, self._choose(self._kernels, is_extended), tail)
        return hidden[: len(wanted)].to(dtype, copy=True)

    def capture(self) -> int:
        """None ahead of time: recording costs no more than running the step."""
        return 0

    def _choose(self, kernels: CpuKernels, is_extended: bool) -> Kernels:
        return self._extended[kernels] if is_extended else kernels

    def _run_graph(self, x: Tensor, is_extended: bool) -> Tensor:
        key = (*self._kernels.plan.shape, is_extended)
        residual = self._hidden[: len(x)].copy_(x)
        if key in self._graphs:
            self._graphs.move_to_end(key)
            graph, result = self._graphs[key]
            graph.replay()
            return result
        with self._team.recording() as graph:
            result = self._forward(residual, self._choose(self._kernels, is_extended), None)
        if graph.is_whole:
            self._graphs[key] = graph, self._buffers.alias(result)
            if len(self._graphs) > KEPT_GRAPHS:
                self._graphs.popitem(last=False)
        return result
