"""The packed file: a line of JSON that says where things lie, then the adapter's pages, ready to be copied."""

import math
import tempfile
from pathlib import Path

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.adapters.layout import Layout
from lorafleet_shard.adapters.peft_file import raw
from lorafleet_shard.adapters.peft_reader import Reduced
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.models.description import PROJECTIONS, Description


class Contents(msgspec.Struct):
    """After the tiles come the sites and the ends, each starting on a line of `Layout.width` elements."""

    vocab: int
    table: list[tuple[int, int, int]]
    sites: dict[int, int] = {}  # the first line of the gain; the shift starts on the line after its last
    ends: dict[str, tuple[int, int, int]] = {}  # the first line, the number of rows, and the elements in each


def pack(adapter: Reduced, model: Description, layout: Layout, dtype: torch.dtype) -> tuple[Contents, Tensor]:
    """The contents, and the elements as (pages, elements of a page)."""
    contents, pieces, lines = Contents(adapter.vocab, [(0, 0, 0)] * model.modules), list[Tensor](), 0

    def append(tensor: Tensor, what: str) -> int:
        nonlocal lines
        if not tensor.is_floating_point():
            tensor = tensor.view(dtype)  # token ids travel as their bits
        elif not (tensor := tensor.to(dtype)).isfinite().all():
            raise AdapterError(f"the weights for {what} hold NaN or infinity, or overflow {dtype}")
        pieces.extend([tensor.flatten(), tensor.new_zeros(-tensor.numel() % layout.width)])
        first, lines = lines, lines + layout.columns(tensor.numel())
        return first

    for module, update in adapter.updates.items():
        what = f"layers.{module // len(PROJECTIONS)}.{PROJECTIONS[module % len(PROJECTIONS)]}"
        a, b = (append(_tiles(matrix, layout), what) // layout.rank for matrix in (update.a, update.b.T * update.scale))
        contents.table[module] = (a, b, math.ceil(len(update.a) / layout.rank))
    for site, pair in adapter.sites.items():
        contents.sites[site] = append(F.pad(pair, (0, -pair.shape[1] % layout.width)), "a magnitude, bias or norm")
    for name, tensor in adapter.ends.items():
        first, rows = append(tensor, name.partition(".")[0]), len(tensor)
        contents.ends[name] = (first, rows, len(pieces[-2]) // rows)
    page_lines = layout.page_tiles * layout.rank
    pieces.append(torch.zeros((-lines % page_lines if lines else page_lines) * layout.width, dtype=dtype))
    return contents, torch.cat(pieces).view(-1, layout.page_elements)


def write(path: Path, contents: Contents, pages: Tensor) -> int:
    """The file appears whole or not at all. Returns its size."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            size = file.write(msgspec.json.encode(contents) + b"\n") + file.write(raw(pages))
        draft.replace(path)
        return size


def _tiles(matrix: Tensor, layout: Layout) -> Tensor:
    """(rank, size) to (rank blocks, columns, a tile's rank, a tile's width)."""
    rank, size = matrix.shape
    padded = F.pad(matrix, (0, -size % layout.width, 0, -rank % layout.rank))
    return padded.reshape(-1, layout.rank, layout.columns(size), layout.width).transpose(1, 2)
