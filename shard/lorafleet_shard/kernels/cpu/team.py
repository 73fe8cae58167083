"""Runs kernels on PyTorch's own OpenMP threads, so that a shard has one team of them. See `source.worker`."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lorafleet_shard.kernels.cpu import library
from lorafleet_shard.kernels.cpu.library import Kernel
from lorafleet_shard.kernels.cpu.source import ARGUMENTS, DONE, FUNCTION, JOBS, LAUNCH_WORDS, TAKEN
from lorafleet_shard.segments import Ints


@dataclass
class Graph:
    """Recorded launches, which run again with no Python between them. Like a CUDA graph, it holds bare addresses."""

    launches: Ints = field(default_factory=lambda: np.zeros((1, LAUNCH_WORDS), np.int64))
    is_whole: bool = True  # false if PyTorch did some of the work, which a replay would leave out

    def replay(self) -> None:
        self.launches[:, [TAKEN, DONE]] = 0
        _run(self.launches.ctypes.data)


class Team:
    def __init__(self) -> None:
        self.threads = torch.get_num_threads()  # the most that there will be; work is cut up for this many
        self._launches = np.zeros((2, LAUNCH_WORDS), np.int64)  # one, and the zeros that end a list
        self._address = self._launches.ctypes.data
        self._graph: Graph | None = None
        self._recorded: list[Ints] = []
        library.load(library.WORKER)

    def launch(self, kernel: Kernel, jobs: int, *arguments: Tensor | float | None) -> None:
        """Calls the kernel once for each job, and returns when all are done. Tensors must be contiguous."""
        words = [value.data_ptr() if isinstance(value, Tensor) else value or 0 for value in arguments]
        launch = self._launches[0]
        launch[FUNCTION] = kernel.address
        launch[JOBS] = jobs
        launch[TAKEN] = launch[DONE] = 0
        kernel.arguments.pack_into(launch.data, ARGUMENTS * launch.itemsize, *words)
        if self._graph:
            self._recorded.append(launch.copy())
        _run(self._address)

    def note_other_work(self) -> None:
        """Says that PyTorch is about to do a part of the pass."""
        if self._graph:
            self._graph.is_whole = False

    @contextmanager
    def recording(self) -> Iterator[Graph]:
        """The launches run as usual, and are in the graph afterwards."""
        self._graph = graph = Graph()
        try:
            yield graph
            graph.launches = np.vstack([*self._recorded, graph.launches])
        finally:
            self._graph = None
            self._recorded = []


def _run(launches: int) -> None:
    """ctypes lets go of the GIL meanwhile."""
    _parallel()(library.load(library.WORKER).address, launches, torch.get_num_threads(), 0)


@cache
def _parallel() -> Any:
    """What `#pragma omp parallel` compiles to: it calls a function on each of the team's threads."""
    # The name finds the library that PyTorch has loaded, and the symbol is found in the OpenMP that it is linked to.
    function = ctypes.CDLL("libtorch_cpu.so").GOMP_parallel
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    function.restype = None
    return function
