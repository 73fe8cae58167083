"""Launches kernels on a pool of threads, and records launches as graphs.

The threads are PyTorch's own OpenMP team, so that no second pool competes with it for the cores. Each of them runs the
loop in `source.worker`.
"""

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
    """Recorded launches, which run again with no Python between them. Like a CUDA graph, it holds raw addresses."""

    # (launches + 1, LAUNCH_WORDS): the launch records, and a row of zeros that ends them.
    launches: Ints = field(default_factory=lambda: np.zeros((1, LAUNCH_WORDS), np.int64))

    def replay(self) -> None:
        self.launches[:, [TAKEN, DONE]] = 0
        _run(self.launches.ctypes.data)


class ThreadPool:
    """Runs each launch of a kernel on all threads, and can record launches for replay."""

    def __init__(self) -> None:
        self.size = torch.get_num_threads()  # work is cut up for this many; later there may be fewer, but not more
        self._launches = np.zeros((2, LAUNCH_WORDS), np.int64)  # one launch record, and the zeros that end a list
        self._address = self._launches.ctypes.data
        self._graph: Graph | None = None
        self._recorded: list[Ints] = []
        library.load(library.WORKER)

    def launch(self, kernel: Kernel, jobs: int, *arguments: Tensor | float | None) -> None:
        """Calls the kernel once for each job, and returns when all are done.

        A tensor is passed as its address, so it must be contiguous. `None` is passed as a null pointer.
        """
        words = [value.data_ptr() if isinstance(value, Tensor) else value or 0 for value in arguments]
        launch = self._launches[0]
        launch[FUNCTION] = kernel.address
        launch[JOBS] = jobs
        launch[TAKEN] = 0
        launch[DONE] = 0
        kernel.arguments.pack_into(launch.data, ARGUMENTS * launch.itemsize, *words)
        if self._graph:
            self._recorded.append(launch.copy())
        _run(self._address)

    @contextmanager
    def recording(self) -> Iterator[Graph]:
        """Records the launches made inside the block, which also run as usual. The graph is filled when it ends."""
        graph = Graph()
        self._graph = graph
        try:
            yield graph
            graph.launches = np.vstack([*self._recorded, graph.launches])
        finally:
            self._graph = None
            self._recorded = []


def _run(launches: int) -> None:
    """Runs the list of launch records at this address in one parallel region. ctypes releases the GIL meanwhile."""
    worker = library.load(library.WORKER)
    _gomp_parallel()(worker.address, launches, torch.get_num_threads(), 0)


@cache
def _gomp_parallel() -> Any:
    """GOMP_parallel(function, argument, threads, flags), which is what `#pragma omp parallel` compiles to."""
    # PyTorch has loaded this library already. Looking the symbol up through it finds the OpenMP that PyTorch uses.
    function = ctypes.CDLL("libtorch_cpu.so").GOMP_parallel
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    function.restype = None
    return function
