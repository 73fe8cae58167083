"""The one form that every quantisation format has in memory.

Each weight is a code of 4 or 8 bits, and stands for the code's value times its group's scale. That value is the code
less the group's zero point for int4 and int8, an entry of `LEVELS` for nf4, fp4 and mxfp4, and an E4M3 float for
fp8.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from lorafleet_shard.config.quantization import BITS, RUN

FRACTION_BITS = 23  # of a float32, below its exponent
_FP4 = [size / 12 for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
# What the sixteen codes stand for, in MXFP4 and in bitsandbytes' two formats.
LEVELS = {
    "mxfp4": _E2M1 + [-level for level in _E2M1],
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

    kind: str  # a key of BITS
    codes: Tensor  # (rows, width * bits / 8) uint8; of two 4-bit codes, the first is the low half
    scales: Tensor  # (rows, groups) float32, which holds every format's scales exactly; but see `compacted`
    zeros: Tensor | None  # (rows, groups) uint8: the zero points, for the integer kinds
    input_order: Tensor | None  # (width,) int32: the input that each column multiplies; None if in order
    groups: Tensor | None  # (width / RUN,) int32: the group of each RUN columns; None if all groups are equally wide

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    @property
    def width(self) -> int:
        """The number of columns, with the padding."""
        return self.codes.shape[1] * 8 // BITS[self.kind]

    def compacted(self) -> "QuantizedWeight":
        """MXFP4's scales are powers of two. This keeps only their exponents, as uint8, which a GPU's kernels take."""
        if self.kind != "mxfp4":
            return self
        return replace(self, scales=(self.scales.view(torch.int32) >> FRACTION_BITS).to(torch.uint8))

    def order_inputs(self, x: Tensor) -> Tensor:
        """From (tokens, inputs) to (tokens, width), in the order of the columns."""
        return x.contiguous() if self.input_order is None else x.index_select(1, self.input_order)

    def dequantize(self) -> Tensor:
        """The weights that the codes stand for, as (rows, width) float32. The columns are in `input_order`."""
        codes = self.codes
        scales = self.scales
        if scales.dtype == torch.uint8:
            scales = (scales.int() << FRACTION_BITS).view(torch.float32)
        zeros = self.zeros
        if self.groups is not None:
            scales = scales[:, self.groups]
            zeros = None if zeros is None else zeros[:, self.groups]
        if self.kind in LEVELS:
            values = _level_pairs(self.kind, codes.device).index_select(0, codes.flatten().int()).view(torch.float32)
        elif self.kind == "fp8":
            # Moving the bits into a float16 is ten times as fast as PyTorch's conversion. The shift by 7 lines up the
            # mantissas, and the mask clears the copy of the sign that lands in the exponent's top bit. The exponents'
            # biases differ by 8, for which the scales make up.
            values = codes.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16).float()
            scales = scales * 256
        else:
            values = (nibbles(codes) if self.kind == "int4" else codes).float()
        values = values.view(*scales.shape, -1)  # (rows, scales in a row, columns that share one)
        if zeros is not None:
            values -= zeros.float()[:, :, None]
        return values.mul_(scales[:, :, None]).flatten(1)

    def can_concatenate(self, other: "QuantizedWeight") -> bool:
        """Whether the rows of both can be one matrix."""
        return (
            self.kind == other.kind
            and self.width == other.width
            and self.scales.shape[1] == other.scales.shape[1]
            and _same_indices(self.input_order, other.input_order)
            and _same_indices(self.groups, other.groups)
        )


class ColumnPermutation:
    """Sorts some columns of a matrix by their groups, and pads the groups, as a `QuantizedWeight` has them."""

    def __init__(self, groups: Tensor) -> None:
        """`groups` is (columns,), and has each column's group. A shard's columns may use only some of the groups."""
        self._used_groups, group_sizes = groups.unique(return_counts=True)
        runs_in_group = (group_sizes + RUN - 1) // RUN
        # From here on, groups are numbered by their index in `_used_groups`, and columns are sorted and padded.
        group_of_run = torch.repeat_interleave(runs_in_group)
        self._group_of_column = group_of_run.repeat_interleave(RUN)
        group_starts = RUN * (runs_in_group.cumsum(0) - runs_in_group)
        columns = torch.arange(len(self._group_of_column), device=groups.device)
        index_in_group = columns - group_starts[self._group_of_column]
        self._is_padding = index_in_group >= group_sizes[self._group_of_column]
        # A column of padding reads input 0, and multiplies it by a weight of zero.
        input_order = torch.zeros_like(columns).masked_scatter_(~self._is_padding, groups.argsort(stable=True))
        is_reordered = self._is_padding.any() or (input_order.diff() != 1).any()
        self._input_order = input_order.int() if is_reordered else None
        self._groups = group_of_run.int() if (runs_in_group != runs_in_group[0]).any() else None

    def pack(self, kind: str, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> QuantizedWeight:
        """`codes` is (rows, columns), a byte for each. `scales` and `zeros` are (rows, all groups of the matrix)."""
        scales = scales[:, self._used_groups].float()
        zeros = None if zeros is None else zeros[:, self._used_groups]
        if self._input_order is not None:
            zero_code: Tensor | int
            if zeros is not None:
                zero_code = zeros[:, self._group_of_column]
            else:
                zero_code = LEVELS[kind].index(0) if kind in LEVELS else 0
            codes = torch.where(self._is_padding, zero_code, codes[:, self._input_order])
        if BITS[kind] == 4:
            codes = codes[:, ::2] | (codes[:, 1::2] << 4)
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
    """Unpacks (..., n) bytes into (..., 2 * n) bytes of 4 bits each, the low half first."""
    wide = packed.short()  # 0x00HL becomes 0x0H0L, whose bytes in little-endian order are L and H
    return wide.bitwise_or_(wide * 16).bitwise_and_(0x0F0F).view(torch.uint8)


@cache
def levels(kind: str, device: torch.device) -> Tensor:
    """`LEVELS[kind]` as a (16,) tensor on the device."""
    return torch.tensor(LEVELS[kind], dtype=torch.float32, device=device)


@cache
def _level_pairs(kind: str, device: torch.device) -> Tensor:
    """For each byte, the two float32 levels that it stands for as one int64, so that one look-up decodes both."""
    return levels(kind, device)[nibbles(torch.arange(256, device=device)).int()].view(torch.int64)


def _same_indices(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)
