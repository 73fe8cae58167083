"""The packed file: a line of JSON that says where things lie, then the adapter's pages, ready to be copied."""

import math
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.config.lora_layout import LoRALayout
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.lora.weights import LoRAWeights


class PackedHeader(msgspec.Struct):
    """Says where an adapter's tensors lie in its pages.

    After the LoRA tiles come the affines, and then the tensors of the embedding and the head. Each of those starts on
    a line, which is `LoRALayout.width` elements. A field's `name` is its key in the file.
    """

    vocab_size: int = msgspec.field(name="vocab")
    table: list[tuple[int, int, int]]
    # For each affine, the first line of its gain. The shift starts on the line after the gain's last.
    affines: dict[int, int] = msgspec.field(default_factory=dict, name="sites")
    # For each tensor, its first line, its number of rows, and the elements in a row.
    embed_and_head: dict[str, tuple[int, int, int]] = msgspec.field(default_factory=dict, name="ends")
    pages: int = 0


class Piece(NamedTuple):
    """A tensor that is to be copied into an adapter's pages, times `scale`, from element `start` on."""

    start: int
    tensor: Tensor
    scale: float
    what: str | None  # its name in an error, or None if it holds no numbers


def pack(
    adapter: LoRAWeights,
    model_config: ModelConfig,
    layout: LoRALayout,
    dtype: torch.dtype,
    max_pages: int = sys.maxsize,
) -> tuple[PackedHeader, Tensor]:
    """The header, and the elements as (pages, elements of a page). Each element is copied once."""
    header = PackedHeader(adapter.vocab_size, [(0, 0, 0)] * model_config.num_modules)
    pieces = list[Piece]()
    lines = 0

    def append(tensor: Tensor, what: str | None, scale: float = 1) -> int:
        nonlocal lines
        pieces.append(Piece(lines * layout.width, tensor, scale, what))
        first = lines
        lines = lines + layout.columns(tensor.numel())
        return first

    for module, update in adapter.loras.items():
        layer, part = divmod(module, len(model_config.projections))
        what: str | None = f"layers.{layer}.{model_config.projections[part]}"
        a = append(_tiles(update.lora_a, layout), what)
        b = append(_tiles(update.lora_b.T, layout).mT, what, update.scaling)
        header.table[module] = (a // layout.rank, b // layout.rank, math.ceil(len(update.lora_a) / layout.rank))
    for affine_id, pair in adapter.affines.items():
        header.affines[affine_id] = append(F.pad(pair, (0, -pair.shape[1] % layout.width)), "a magnitude, bias or norm")
    for name, tensor in adapter.embed_and_head.items():
        tensor = _pad_rank(name, tensor, layout)
        rows = len(tensor)
        what = name.partition(".")[0]
        if not tensor.is_floating_point():  # token ids travel as their bits
            tensor = tensor.view(dtype)
            what = None
        header.embed_and_head[name] = (append(tensor, what), rows, tensor.numel() // rows)
    pages = _join(pieces, lines, layout, dtype, max_pages)
    header.pages = len(pages)
    return header, pages


def packed_path(cache: Path, digest: str, shard: int) -> Path:
    return cache / (f"{digest}.{shard}" if shard else digest)


def write(path: Path, header: PackedHeader, pages: Tensor) -> int:
    """The file appears whole or not at all. Returns its size."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            size = file.write(msgspec.json.encode(header) + b"\n") + file.write(raw_bytes(pages))
        draft.replace(path)
        return size


def _tiles(matrix: Tensor, layout: LoRALayout) -> Tensor:
    """(rank, size) to (rank blocks, columns, a tile's rank, a tile's width), as a view unless it needs padding."""
    rank, size = matrix.shape
    if any(padding := (0, -size % layout.width, 0, -rank % layout.rank)):
        matrix = F.pad(matrix, padding)
    return matrix.view(-1, layout.rank, layout.columns(size), layout.width).transpose(1, 2)


def _pad_rank(name: str, tensor: Tensor, layout: LoRALayout) -> Tensor:
    """A LoRA on the embedding or the head takes whole rank blocks, as one on a projection does."""
    if name.endswith(".tall") and (padding := -tensor.shape[1] % layout.rank):
        return F.pad(tensor, (0, padding))
    if name.endswith(".wide") and (padding := -len(tensor) % layout.rank):
        return F.pad(tensor, (0, 0, 0, padding))
    return tensor


def _join(pieces: list[Piece], lines: int, layout: LoRALayout, dtype: torch.dtype, max_pages: int) -> Tensor:
    count = max(1, math.ceil(lines * layout.width / layout.page_elements))
    page_bytes = layout.page_elements * dtype.itemsize
    if count > max_pages:
        raise AdapterError(
            f"it needs {count * page_bytes:,} bytes, but the whole adapter pool has "
            f"{max_pages * page_bytes:,}; raise --adapter-memory-fraction or --memory-limit"
        )
    # NumPy takes pages that the system has zeroed, where PyTorch would write the zeros again.
    flat = torch.from_numpy(np.zeros(count * page_bytes, np.uint8)).view(dtype)
    places = [flat[start : start + tensor.numel()].view(tensor.shape) for start, tensor, _, _ in pieces]
    for place, (_, tensor, scale, _) in zip(places, pieces, strict=True):
        if scale == 1:
            place.copy_(tensor)
        else:  # rounded once, to the pool's type
            torch.mul(tensor if tensor.dtype == dtype else tensor.float(), scale, out=place)
    if not _is_finite(flat):
        for place, piece in zip(places, pieces, strict=True):
            if piece.what and not _is_finite(place):
                raise AdapterError(f"the weights for {piece.what} hold NaN or infinity, or overflow {dtype}")
    return flat.view(count, -1)


def _is_finite(tensor: Tensor) -> bool:
    """One pass and no temporary, unlike `isfinite`. NaN wins both comparisons."""
    return all(map(math.isfinite, tensor.aminmax()))


def raw_bytes(tensor: Tensor) -> memoryview:
    """The bytes of a tensor in host memory; they are the tensor's own if it is contiguous."""
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data
