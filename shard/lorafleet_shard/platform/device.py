"""The device: which one, how much memory it has, and its streams and graphs. On a CPU all work is done at once."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.sizes import auto_dtype
from lorafleet_shard.errors import ModelError
from lorafleet_shard.platform.gpu_support import check_triton, checked_architecture

CGROUP = Path("/sys/fs/cgroup")
# Triton's interpreter takes an H100's tiles. It runs programs one by one, so it stands in for a much smaller GPU.
INTERPRETED_ARCHITECTURE = "sm_90"
INTERPRETED_MULTIPROCESSORS = 8


class Device:
    """A shard's GPU or its share of the CPU, with the dtype and the back end that it computes with."""

    def __init__(
        self, kind: str, dtype: str, model_config: ModelConfig, local_rank: int = 0, local_shards: int = 1
    ) -> None:
        """This is number `local_rank` of the machine's `local_shards`. Each takes a GPU, or a share of the CPU."""
        if kind == "cuda" and not torch.cuda.is_available():
            raise ModelError(f"--device cuda: PyTorch {torch.__version__} sees no GPU; use --device cpu")
        self.kind = kind if kind != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
        self.is_gpu = self.kind == "cuda"
        if self.is_gpu and local_shards > (found := torch.cuda.device_count()):
            raise ModelError(f"{local_shards} shards need a GPU each, and PyTorch sees {found}; lower --num-shard")
        self.torch_device = torch.device("cuda", local_rank) if self.is_gpu else torch.device("cpu")
        self._local_shards = local_shards
        self.set_current()
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        self.triton = self.is_gpu or interpreted
        self.architecture = INTERPRETED_ARCHITECTURE
        self.multiprocessors = INTERPRETED_MULTIPROCESSORS
        if self.is_gpu:
            properties = torch.cuda.get_device_properties(self.torch_device)
            self.architecture = checked_architecture(properties)
            self.multiprocessors = properties.multi_processor_count
            if not interpreted:
                check_triton()
        self.dtype_name = dtype if dtype != "auto" else auto_dtype(model_config, self.kind)
        if self.dtype_name == "bfloat16" and self.triton and not self.is_gpu:
            raise ModelError("Triton's interpreter multiplies bfloat16 wrongly; use --dtype float32 or float16")
        self.dtype: torch.dtype = getattr(torch, self.dtype_name)
        self._graph_pool: Any = None
        self._outside = _outside_pytorch() if self.is_gpu else 0
        if "OMP_NUM_THREADS" not in os.environ:  # PyTorch counts the host's cores, not the container's share
            torch.set_num_threads(max(1, min([torch.get_num_threads(), *cgroup_cores(CGROUP)]) // local_shards))

    def set_current(self) -> None:
        """Every thread that uses the GPU must call this first, or it would work on the machine's first one."""
        if self.is_gpu:
            torch.cuda.set_device(self.torch_device)

    @property
    def name(self) -> str:
        if self.is_gpu:
            return torch.cuda.get_device_name()
        return "CPU, under Triton's interpreter" if self.triton else "CPU"

    def free_memory(self) -> int:
        if self.is_gpu:
            return torch.cuda.mem_get_info()[0]
        return min([psutil.virtual_memory().available, *cgroup_room(CGROUP)]) // self._local_shards

    def taken_outside_pytorch(self) -> int:
        """On a GPU, since this object was made: by graphs, kernels, the collectives' buffers and other processes."""
        return max(0, _outside_pytorch() - self._outside)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Zeros rather than empty, so that the memory is really taken at start."""
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.torch_device)

    def staging(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Host memory that the device can copy to and from while the host goes on."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.is_gpu)

    def upload(self, array: NDArray[Any], into: Tensor | None = None) -> Tensor:
        source = torch.from_numpy(np.ascontiguousarray(array))
        if self.is_gpu:
            source = source.pin_memory()
        return (
            source.to(self.torch_device, non_blocking=True) if into is None else into.copy_(source, non_blocking=True)
        )

    def download(self, tensor: Tensor) -> Tensor:
        """Holds the values once a later `record_event` is reached."""
        return self.staging(*tensor.shape, dtype=tensor.dtype).copy_(tensor, non_blocking=True)

    def new_stream(self, priority: int = 0) -> torch.cuda.Stream | None:
        return torch.cuda.Stream(priority=priority) if self.is_gpu else None

    def record_event(self) -> torch.cuda.Event | None:
        """The point after all work launched so far on the current stream."""
        return torch.cuda.current_stream().record_event() if self.is_gpu else None

    def wait_event(self, event: torch.cuda.Event | None) -> None:
        if event is not None:
            event.synchronize()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A graph of `work`, which must read and write fixed buffers only. Graphs share their scratch memory."""
        if not self.is_gpu:
            return work
        work()  # compiles the kernels, which cannot happen during capture
        graph = torch.cuda.CUDAGraph()
        self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()
        # NCCL's watchdog thread goes on asking about its events, which would otherwise break the capture.
        with torch.cuda.graph(graph, pool=self._graph_pool, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def release(self) -> None:
        """Returns the memory of tensors and graphs that are gone."""
        self._graph_pool = None
        if self.is_gpu:
            torch.cuda.empty_cache()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps the gaps between weights otherwise
            trim(0)


def _outside_pytorch() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def cgroup_room(root: Path) -> list[int]:
    """What the container's limit leaves under cgroup v2 or v1, if it has one. Idle file cache counts as free."""
    rooms = []
    for folder, limit, used, cache in (
        (root, "memory.max", "memory.current", "inactive_file"),
        (root / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ):
        try:
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            rooms.append(int((folder / limit).read_text()) - int((folder / used).read_text()) + int(stats[cache]))
        except (OSError, ValueError, KeyError):  # not this version, or the limit is "max"
            continue
    return rooms


def cgroup_cores(root: Path) -> list[int]:
    """The whole cores in the container's CPU quota under cgroup v2 or v1, if it has one."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
        except (OSError, ValueError):  # not this version, or the quota is "max"
            continue
        return [max(1, quota // period)] if quota > 0 else []
    return []


def is_out_of_memory(error: BaseException) -> bool:
    """Only PyTorch's own GPU allocator has an exception type for it."""
    signs = ("can't allocate memory", "out of memory", "BLAS_STATUS_ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )
