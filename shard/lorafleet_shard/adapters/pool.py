"""The adapter pool on the device, and the thread that copies packed files into it beside the steps."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BufferedIOBase
from pathlib import Path

import torch
from torch import Tensor

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.adapters.layout import Layout
from lorafleet_shard.adapters.packed import raw
from lorafleet_shard.device import Device
from lorafleet_shard.models.description import Description

STAGING_BYTES = 16 << 20


class Pool:
    """Kernels reach a tile as `pages[page_table[slot, tile // page_tiles]]`; see `layout`."""

    def __init__(self, model: Description, layout: Layout, capacity: pb.Capacity, device: Device) -> None:
        self.layout = layout
        self.pages = device.zeros(max(1, capacity.pages), layout.page_elements)
        slots, most = capacity.slots + 1, min(len(self.pages), layout.most_pages(model))
        self.page_table = device.zeros(slots, most, dtype=torch.int32)
        self.modules = device.zeros(slots, model.modules, 3, dtype=torch.int32)
        self.loads = 0  # lets a back end see that what it derived from the tables is out of date
        self._device = device
        self._thread = ThreadPoolExecutor(1, "adapter-copy")
        self._stream = device.new_stream()

    def load(self, load: pb.Load, folder: Path, done: Callable[[BaseException | None], None]) -> None:
        """Call between steps. The copy waits for the steps already launched, which may still read those pages."""
        launched = self._device.mark()

        def copy() -> None:
            self._device.wait(launched)
            with torch.cuda.stream(self._stream):
                self._copy(load, folder / load.digest)
                self._device.wait(self._device.mark())
            self.loads += 1

        self._thread.submit(copy).add_done_callback(lambda future: done(future.exception()))

    def describe(self, slot: int, table: Tensor, pages: Sequence[int]) -> None:
        self.modules[slot].copy_(table)
        self.page_table[slot, : len(pages)].copy_(torch.tensor(pages, dtype=torch.int32))

    def _copy(self, load: pb.Load, path: Path) -> None:
        pages = list(load.pages)
        if not (0 < load.slot < len(self.modules) and pages and min(pages) >= 0 and max(pages) < len(self.pages)):
            raise ValueError(f"slot {load.slot} or one of its pages is outside the pool")
        table = torch.empty(self.modules.shape[1:], dtype=torch.int32)
        if path.stat().st_size != table.nbytes + len(pages) * self.pages[0].nbytes:
            raise ValueError(f"the packed file does not have the size of {len(pages)} pages")
        with path.open("rb") as file:
            file.readinto(raw(table))
            if self._device.is_gpu:
                self._copy_staged(file, pages)
            else:
                for page in pages:
                    file.readinto(raw(self.pages[page]))
        self.describe(load.slot, table, pages)

    def _copy_staged(self, file: BufferedIOBase, pages: list[int]) -> None:
        """Through pinned memory, which PyTorch reuses as soon as the copies out of it are done."""
        at_once = max(1, STAGING_BYTES // self.pages[0].nbytes)
        for first in range(0, len(pages), at_once):
            some = pages[first : first + at_once]
            staging = self._device.staging(at_once, self.layout.page_elements, dtype=self.pages.dtype)
            file.readinto(raw(staging[: len(some)]))
            for page, source in zip(some, staging, strict=False):
                self.pages[page].copy_(source, non_blocking=True)
