"""The adapter pool on the device, and the thread that copies packed files into it beside the steps."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BufferedIOBase
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.lora_layout import LoRALayout
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.lora.packed import PackedHeader, packed_path, raw_bytes
from lorafleet_shard.platform.device import Device
from lorafleet_shard.segments import find_runs

STAGING_BYTES = 16 << 20


class LoRAPool:
    """The paged memory that holds the weights of every loaded adapter, and the tables by which kernels find them.

    The router gives each adapter a slot and pages. A tile lies in `pages[page_table[slot, tile // page_tiles]]`; see
    `config.lora_layout`. Slot 0 stands for the base model, and stays empty.
    """

    def __init__(self, model_config: ModelConfig, layout: LoRALayout, capacity: pb.Capacity, device: Device) -> None:
        self.layout = layout
        self.pages = device.zeros(max(1, capacity.pages), layout.page_elements)
        slots = capacity.slots + 1
        max_pages = min(len(self.pages), layout.max_pages(model_config))
        self.page_table = device.zeros(slots, max_pages, dtype=torch.int32)
        # For each module: (first tile of A, first tile of B, rank blocks).
        self.module_table = device.zeros(slots, model_config.num_modules, 3, dtype=torch.int32)
        # For each affine: its first line plus 1, or 0 if the adapter has none there.
        self.affine_table = device.zeros(slots, model_config.num_affines, dtype=torch.int32)
        # On the host, for each slot:
        self.headers = [PackedHeader(model_config.vocab_size, [])] * slots
        self.vocab_sizes = np.full(slots, model_config.vocab_size)
        self.has_affines = np.zeros(slots, np.bool_)
        self.has_embed_and_head = np.zeros(slots, np.bool_)
        self._device = device
        self._base_vocab = model_config.vocab_size
        self._shard = model_config.shard
        self._thread = ThreadPoolExecutor(1, "adapter-copy", device.set_current)
        self._stream = device.new_stream()

    def load(
        self,
        load: pb.Load,
        folder: Path,
        done: Callable[[BaseException | None], None],
        restore: Callable[[pb.Load], None] | None = None,
    ) -> None:
        """Call between steps. The copy waits for the steps already launched, if they may still read those pages."""
        launched = None if load.unread else self._device.record_event()
        path = packed_path(folder, load.digest, self._shard)

        def copy() -> None:
            if restore and not path.exists():
                restore(load)
            self._device.wait_event(launched)
            with torch.cuda.stream(self._stream):
                self._copy(load, path)
                self._device.wait_event(self._device.record_event())

        self._thread.submit(copy).add_done_callback(lambda future: done(future.exception()))

    def set_slot(self, slot: int, header: PackedHeader, pages: Sequence[int]) -> None:
        """Points a slot's tables at an adapter that lies in these pages."""
        affines = np.zeros(self.affine_table.shape[1], np.int32)
        affines[list(header.affines)] = [line + 1 for line in header.affines.values()]
        self.affine_table[slot].copy_(torch.from_numpy(affines))
        self.module_table[slot].copy_(torch.tensor(header.table, dtype=torch.int32))
        self.page_table[slot, : len(pages)].copy_(torch.tensor(pages, dtype=torch.int32))
        self.headers[slot] = header
        self.vocab_sizes[slot] = header.vocab_size
        self.has_affines[slot] = bool(header.affines)
        self.has_embed_and_head[slot] = bool(header.embed_and_head) or header.vocab_size != self._base_vocab

    def read_rows(self, slot: int, name: str, part: slice = slice(None)) -> Tensor:
        """A copy of consecutive rows of one of an adapter's `embed_and_head` tensors."""
        first, rows, size = self.headers[slot].embed_and_head[name]
        start, stop, _ = part.indices(rows)
        skipped, within = divmod(start * size, self.layout.width)
        count = (stop - start) * size
        first_line = first + skipped
        lines = torch.arange(first_line, first_line + self.layout.columns(within + count), device=self.pages.device)
        return self._gather(slot, lines, self.layout.width).view(-1)[within : within + count].view(-1, size)

    def row_views(self, slot: int, name: str) -> Iterator[tuple[slice, Tensor]]:
        """All of an `embed_and_head` tensor, as views of a pool on the CPU, each with the rows that it holds.

        A view runs on while the adapter's pages are neighbours in the pool. Only a row across a gap is copied.
        """
        first, rows, size = self.headers[slot].embed_and_head[name]
        start = first * self.layout.width
        page = self.layout.page_elements
        pages = self.page_table[slot].numpy().astype(np.int64)
        offsets = pages - np.arange(len(pages))  # the same for neighbours
        done = 0
        for run, length in np.stack(find_runs(offsets), 1).tolist():
            if done < rows and start + done * size < run * page:
                yield slice(done, done + 1), self.read_rows(slot, name, slice(done, done + 1))
                done += 1
            stop = min(rows, ((run + length) * page - start) // size)
            if done < stop:
                at = start + int(offsets[run]) * page
                yield slice(done, stop), self.pages.view(-1)[at + done * size : at + stop * size].view(-1, size)
                done = stop

    def gather_rows(self, slot: int, name: str, rows: Tensor) -> Tensor:
        """A copy of any rows of one of an adapter's `embed_and_head` tensors."""
        first, _, size = self.headers[slot].embed_and_head[name]
        elements = (first * self.layout.width + rows * size)[:, None] + torch.arange(size, device=rows.device)
        return self._gather(slot, elements.view(-1), 1).view(-1, size)

    def _gather(self, slot: int, pieces: Tensor, size: int) -> Tensor:
        """Takes the adapter as a row of pieces of `size` elements each, and copies those with these numbers."""
        per_page = self.layout.page_elements // size
        places = self.page_table[slot].long().index_select(0, pieces // per_page).mul_(per_page).add_(pieces % per_page)
        return self.pages.view(-1, size).index_select(0, places)

    def _copy(self, load: pb.Load, path: Path) -> None:
        pages = list(load.pages)
        if not (0 < load.slot < len(self.module_table) and pages and min(pages) >= 0 and max(pages) < len(self.pages)):
            raise ValueError(f"slot {load.slot} or one of its pages is outside the pool")
        with path.open("rb") as file:
            header = msgspec.json.decode(file.readline(), type=PackedHeader)
            pages = pages[: header.pages]  # another shard's part may be larger
            if path.stat().st_size != file.tell() + len(pages) * self.pages[0].nbytes:
                raise ValueError(f"the packed file does not have the size of {len(pages)} pages")
            if self._device.is_gpu:
                self._copy_staged(file, pages)
            else:
                for page in pages:
                    file.readinto(raw_bytes(self.pages[page]))
        self.set_slot(load.slot, header, pages)

    def _copy_staged(self, file: BufferedIOBase, pages: list[int]) -> None:
        """Through pinned memory, which PyTorch reuses as soon as the copies out of it are done."""
        at_once = max(1, STAGING_BYTES // self.pages[0].nbytes)
        for first in range(0, len(pages), at_once):
            some = pages[first : first + at_once]
            staging = self._device.staging(at_once, self.layout.page_elements, dtype=self.pages.dtype)
            file.readinto(raw_bytes(staging[: len(some)]))
            for page, source in zip(some, staging, strict=False):
                self.pages[page].copy_(source, non_blocking=True)
