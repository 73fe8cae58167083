"""Runs a step's forward pass on the CPU.

In a small step, Python's work between the launches would be much of the time. So the launches are recorded as a graph
while the step runs, and the next step of the same shape replays them in a single call, as a CUDA graph would. Unlike on
a GPU, a step is never padded to fit a graph.
"""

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
        self._block_tables = workspace.make_block_tables()
        self._buffers = ActivationBuffers(capacity.rows + capacity.prefill_tokens)
        self._kernels = CpuKernels(workspace, self._block_tables, self._thread_pool, self._buffers)
        # An `OutputSelection` is a batch of its own, so it needs kernels with a plan of their own.
        self._selection_kernels = CpuKernels(workspace, self._block_tables, self._thread_pool, self._buffers)
        self._affine_kernels = {
            kernels: AffineKernels(kernels, model_config) for kernels in (self._kernels, self._selection_kernels)
        }
        # A graph holds addresses, so every graph reads its embeddings from here.
        self._graph_input = torch.zeros(GRAPH_TOKENS, model_config.hidden_size, dtype=torch.float32)
        # An LRU cache from (*plan.shape, has_affines) to a graph and the tensor in which it leaves its result.
        self._graphs: OrderedDict[tuple[int, ...], tuple[Graph, Tensor]] = OrderedDict()

    def set_blocks(self, changes: Ints) -> None:
        rows, indexes, *blocks_by_group = changes.T
        for table, blocks in zip(self._block_tables, blocks_by_group, strict=True):
            table.numpy()[rows, indexes] = blocks

    def run(self, x: Tensor, batch: BatchMetadata, output_indices: Ints, eager: bool) -> Tensor:
        dtype = x.dtype
        has_affines = bool(self._workspace.pool.has_affines[batch.lora_slots].any())
        self._kernels.plan.fill(batch)
        if not self._workspace.model_config.transformers_info:  # a Transformers class keeps the model's dtype
            x = x.float()
        if not eager and self._fits_graph(len(x), has_affines):
            hidden = self._replay_or_record(x, has_affines)
            return hidden.index_select(0, torch.from_numpy(output_indices)).to(dtype)
        selection = None
        if 0 < len(output_indices) < len(x):
            self._selection_kernels.plan.fill_adapters(batch.lora_slots[output_indices])
            kernels = self._wrap_for_affines(self._selection_kernels, has_affines)
            selection = OutputSelection(torch.from_numpy(output_indices), kernels)
        hidden = self._model.forward(x, self._wrap_for_affines(self._kernels, has_affines), selection)
        return hidden[: len(output_indices)].to(dtype, copy=True)  # the copy frees the activation buffer

    def capture(self) -> int:
        """Captures no graphs ahead of time, since recording one costs no more than running its step."""
        return 0

    def _fits_graph(self, tokens: int, has_affines: bool) -> bool:
        """A graph records only kernel launches, so it cannot serve a step of which PyTorch does any part."""
        qk_norm_in_torch = has_affines and self._workspace.model_config.use_qk_norm  # see `AffineKernels.attend`
        return tokens <= GRAPH_TOKENS and not self._model.uses_torch_ops and not qk_norm_in_torch

    def _wrap_for_affines(self, kernels: CpuKernels, has_affines: bool) -> Kernels:
        return self._affine_kernels[kernels] if has_affines else kernels

    def _replay_or_record(self, x: Tensor, has_affines: bool) -> Tensor:
        """The hidden states of all tokens, from the graph for this step's shape, which is recorded if there is none."""
        key = (*self._kernels.plan.shape, has_affines)
        residual = self._graph_input[: len(x)].copy_(x)
        if key in self._graphs:
            self._graphs.move_to_end(key)
            graph, result = self._graphs[key]
            graph.replay()
            return result
        with self._thread_pool.recording() as graph:
            result = self._model.forward(residual, self._wrap_for_affines(self._kernels, has_affines), selection=None)
        self._graphs[key] = graph, self._buffers.alias(result)
        if len(self._graphs) > KEPT_GRAPHS:
            self._graphs.popitem(last=False)
        return result
