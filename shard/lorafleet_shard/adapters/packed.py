"""The packed file: an adapter's table as int32, then its tiles, ready to be copied page by page."""

import hashlib
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.adapters.layout import Layout
from lorafleet_shard.adapters.peft_reader import Update
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.models.description import PROJECTIONS, Description


def digest(updates: Mapping[int, Update], text_files: Mapping[str, str]) -> str:
    """Covers all that changes an answer, and nothing of this server, so that replicas agree on it."""
    state = hashlib.sha256(repr(sorted(text_files.items())).encode())
    for module, update in updates.items():
        state.update(repr((module, update.scale, len(update.a), update.a.dtype, update.b.dtype)).encode())
        state.update(raw(update.a))
        state.update(raw(update.b))
    return state.hexdigest()


def pack(
    updates: Mapping[int, Update], model: Description, layout: Layout, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The table, and the tiles as (pages, elements of a page)."""
    table, pieces, tiles = [(0, 0, 0)] * model.modules, [], 0
    for module, update in updates.items():
        a, b = _tiles(update.a, layout, dtype), _tiles(update.b.T.float() * update.scale, layout, dtype)
        if not (a.isfinite().all() and b.isfinite().all()):
            layer, part = divmod(module, len(PROJECTIONS))
            raise AdapterError(
                f"the weights for layers.{layer}.{PROJECTIONS[part]} hold NaN or infinity, or overflow {dtype}"
            )
        table[module] = (tiles, tiles + len(a), math.ceil(len(update.a) / layout.rank))
        pieces += [a, b]
        tiles += len(a) + len(b)
    pieces.append(torch.zeros(-tiles % layout.page_tiles, layout.rank * layout.width, dtype=dtype))
    return torch.tensor(table, dtype=torch.int32), torch.cat(pieces).view(-1, layout.page_elements)


def write(path: Path, table: Tensor, pages: Tensor) -> None:
    """The file appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            file.write(raw(table))
            file.write(raw(pages))
        draft.replace(path)


def raw(tensor: Tensor) -> memoryview:
    """The bytes of a tensor in host memory; they are the tensor's own if it is contiguous."""
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data


def _tiles(matrix: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    """(rank, size) to (tiles, elements of a tile)."""
    rank, size = matrix.shape
    padded = F.pad(matrix.to(dtype), (0, -size % layout.width, 0, -rank % layout.rank))
    blocks = padded.reshape(-1, layout.rank, layout.columns(size), layout.width)
    return blocks.transpose(1, 2).reshape(-1, layout.rank * layout.width)
