"""Runs a step on the CPU. A small one is recorded as a graph, so that the next of its shape is a single call."""

from collections import OrderedDict

import torch
from torch import Tensor

from lorafleet_shard.config.scratch.cpu import GRAPH_TOKENS, KEPT_GRAPHS
from lorafleet_shard.kernels import BatchMetadata, ForwardModel, Kernels, OutputSelection
from lorafleet_shard.kernels.affine import AffineKernels
from lorafleet_shard.kernels.cpu.buffers import ActivationBuffers
from lorafleet_shard.kernels.cpu.launches import CpuKernels
from lorafleet_shard.kernels.cpu.thread_pool import Graph, ThreadPool
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.segments import Ints


class CpuBackend:
    """The `Backend` for a CPU. It keeps the graphs of the step shapes that it has seen most recently."""

    def __init__(self, model: ForwardModel, workspace: Workspace) -> None:
        capacity = workspace.capacity
        model_config = workspace.model_config
        self._model = model
        self._workspace = workspace
        self._thread_pool = ThreadPool()
        self._block_table = torch.zeros(capacity.rows, workspace.max_blocks_per_row, dtype=torch.int32)
        self._buffers = ActivationBuffers(capacity.rows + capacity.prefill_tokens)
        self._kernels = CpuKernels(workspace, self._block_table, self._thread_pool, self._buffers)
        self._selection_kernels = CpuKernels(workspace, self._block_table, self._thread_pool, self._buffers)
        self._affine_kernels = {
            kernels: AffineKernels(kernels, model_config) for kernels in (self._kernels, self._selection_kernels)
        }
        self._graph_input = torch.zeros(GRAPH_TOKENS, model_config.hidden_size, dtype=torch.float32)
        # By the plan's shape and whether the step has affines: the graph, and where it leaves its result.
        self._graphs: OrderedDict[tuple[int, ...], tuple[Graph, Tensor]] = OrderedDict()

    def set_blocks(self, changes: Ints) -> None:
        rows, indexes, blocks = changes.T
        self._block_table.numpy()[rows, indexes] = blocks

    def run(self, x: Tensor, batch: BatchMetadata, output_indices: Ints, eager: bool) -> Tensor:
        dtype = x.dtype
        has_affines = bool(self._workspace.pool.has_affines[batch.lora_slots].any())
        self._kernels.plan.fill(batch)
        if not self._workspace.model_config.transformers_info:
            x = x.float()
        if not eager and self._fits_graph(len(x), has_affines):
            return self._run_graph(x, has_affines).index_select(0, torch.from_numpy(output_indices)).to(dtype)
        selection = None
        if 0 < len(output_indices) < len(x):
            self._selection_kernels.plan.fill_adapters(batch.lora_slots[output_indices])
            kernels = self._choose(self._selection_kernels, has_affines)
            selection = OutputSelection(torch.from_numpy(output_indices), kernels)
        hidden = self._model.forward(x, self._choose(self._kernels, has_affines), selection)
        return hidden[: len(output_indices)].to(dtype, copy=True)

    def capture(self) -> int:
        """None ahead of time: recording costs no more than running the step."""
        return 0

    def _fits_graph(self, tokens: int, has_affines: bool) -> bool:
        """A graph records only kernel launches, so it cannot serve a step of which PyTorch does any part."""
        torch_norms_heads = has_affines and self._workspace.model_config.use_qk_norm  # see `AffineKernels.attend`
        return tokens <= GRAPH_TOKENS and not self._model.uses_torch_ops and not torch_norms_heads

    def _choose(self, kernels: CpuKernels, has_affines: bool) -> Kernels:
        return self._affine_kernels[kernels] if has_affines else kernels

    def _run_graph(self, x: Tensor, has_affines: bool) -> Tensor:
        key = (*self._kernels.plan.shape, has_affines)
        residual = self._graph_input[: len(x)].copy_(x)
        if key in self._graphs:
            self._graphs.move_to_end(key)
            graph, result = self._graphs[key]
            graph.replay()
            return result
        with self._thread_pool.recording() as graph:
            result = self._model.forward(residual, self._choose(self._kernels, has_affines), None)
        self._graphs[key] = graph, self._buffers.alias(result)
        if len(self._graphs) > KEPT_GRAPHS:
            self._graphs.popitem(last=False)
        return result
