"""The one form that every format has in memory: a weight is its code's value times its group's scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from lorafleet_shard.config.quantization import BITS, RUN

_FP4 = [size / 12 for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
# What bitsandbytes' sixteen codes stand for.
LEVELS = {
    "fp4": _FP4 + [-level for level in _FP4],
    "nf4": [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
}  # fmt: skip


@dataclass(frozen=True)
class QuantizedWeight:
    """A quantised (outputs, inputs) matrix, as the kernels of both back ends take it.

    A group is the columns that share a scale. Columns are sorted by group, which undoes act-order, and each group is
    padded with weights of zero to a multiple of RUN columns.
    """

    kind: str
    codes: Tensor  # (rows, width * bits / 8) uint8; of two 4-bit codes, the first is the low half
    scales: Tensor  # (rows, groups) float32, which holds every format's scales exactly
    zeros: Tensor | None  # (rows, groups) uint8: the code of zero, for the integer kinds
    input_order: Tensor | None  # (width,) int32: the input that each column multiplies; None if in order
    groups: Tensor | None  # (width / RUN,) int32: each run's group, unless all groups are equally wide

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    @property
    def width(self) -> int:
        return self.codes.shape[1] * 8 // BITS[self.kind]

    def order_inputs(self, x: Tensor) -> Tensor:
        """From (tokens, inputs) to (tokens, width), in the order of the columns."""
        return x.contiguous() if self.input_order is None else x.index_select(1, self.input_order)

    def dequantize(self) -> Tensor:
        """The weights that the codes stand for, as (rows, width) float32. The columns are in `input_order`."""
        codes = self.codes
        scales = self.scales
        zeros = self.zeros
        if self.groups is not None:
            scales = scales[:, self.groups]
            zeros = None if zeros is None else zeros[:, self.groups]
        if self.kind in LEVELS:
            values = _pairs(self.kind, codes.device).index_select(0, codes.flatten().int()).view(torch.float32)
        elif self.kind == "fp8":  # moved into a float16's bits, which is ten times as fast as PyTorch's conversion
            values = codes.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16).float()
            scales = scales * 256
        else:
            values = (nibbles(codes) if self.kind == "int4" else codes).float()
        values = values.view(*scales.shape, -1)
        if zeros is not None:
            values -= zeros.float()[:, :, None]
        return values.mul_(scales[:, :, None]).flatten(1)

    def can_concatenate(self, other: "QuantizedWeight") -> bool:
        """Whether the rows of both can be one matrix."""
        indexes = ((self.input_order, other.input_order), (self.groups, other.groups))
        alike = (self.kind, self.width, self.scales.shape[1]) == (other.kind, other.width, other.scales.shape[1])
        return alike and all(a is b if a is None or b is None else torch.equal(a, b) for a, b in indexes)


class ColumnPermutation:
    """Sorts some columns of a matrix by their groups, and pads the groups, as a `QuantizedWeight` has them."""

    def __init__(self, groups: Tensor) -> None:
        self._kept, counts = groups.unique(return_counts=True)
        runs = (counts + RUN - 1) // RUN
        of_run = torch.repeat_interleave(runs)
        self._of_column = of_run.repeat_interleave(RUN)
        place = (
            torch.arange(len(self._of_column), device=groups.device) - RUN * (runs.cumsum(0) - runs)[self._of_column]
        )
        self._filler = place >= counts[self._of_column]
        input_order = torch.zeros_like(place).masked_scatter_(~self._filler, groups.argsort(stable=True))
        self._input_order = input_order.int() if self._filler.any() or (input_order.diff() != 1).any() else None
        self._groups = of_run.int() if (runs != runs[0]).any() else None

    def pack(self, kind: str, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantizedWeight:
        """From a byte for each of those columns, and the scales and zero points of all the matrix's groups."""
        scales = scales[:, self._kept].float()
        zeros = None if zeros is None else zeros[:, self._kept]
        if self._input_order is not None:
            zero = LEVELS.get(kind, [0]).index(0) if zeros is None else zeros[:, self._of_column]
            codes = torch.where(self._filler, zero, codes[:, self._input_order])
        if BITS[kind] == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        return QuantizedWeight(
            kind=kind,
            codes=codes.contiguous(),
            scales=scales,
            zeros=zeros,
            input_order=self._input_order,
            groups=self._groups,
        )


def concatenate(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """The rows of all parts, as one matrix. It copies them, so that nothing larger stays alive behind a view."""

    def rows(field: str) -> Tensor:
        return torch.cat([getattr(part, field) for part in parts]).contiguous()

    zeros = None if parts[0].zeros is None else rows("zeros")
    return replace(parts[0], codes=rows("codes"), scales=rows("scales"), zeros=zeros)


def nibbles(packed: Tensor) -> Tensor:
    """From bytes to their halves, the low one first."""
    wide = packed.short()
    return wide.bitwise_or_(wide * 16).bitwise_and_(0x0F0F).view(torch.uint8)


@cache
def levels(kind: str, device: torch.device) -> Tensor:
    return torch.tensor(LEVELS[kind], dtype=torch.float32, device=device)


@cache
def _pairs(kind: str, device: torch.device) -> Tensor:
    """The two levels that each byte stands for, as one number."""
    return levels(kind, device)[nibbles(torch.arange(256, device=device)).int()].view(torch.int64)
