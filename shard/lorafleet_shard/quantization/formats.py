"""Reads quantised matrices as AWQ, GPTQ, FP8, compressed-tensors and bitsandbytes store them, or quantises others.

Each format has a function that checks a module's tensors and returns a `QuantizedReader`. A matrix is always
(outputs, inputs) here, whichever way the file has it, and a word is an int32 that holds several codes.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.config.quantization import BITS, MXFP4_BLOCK, QuantizationConfig, QuantScheme
from lorafleet_shard.errors import ModelError
from lorafleet_shard.quantization.weight import LEVELS, ColumnPermutation, QuantizedWeight, concatenate, levels, nibbles

PIECE = 1 << 22  # weights that are unpacked at a time, which bounds the temporary memory while a model loads
NAMED_FLOATS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
FLOATS = tuple(NAMED_FLOATS.values())
SCALES = (*FLOATS, torch.float8_e8m0fnu)  # the dtypes of scales in FP8 and compressed-tensors checkpoints
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # AWQ interleaves eight outputs in a word: output i is the code at AWQ_ORDER[i]


class UnpackedRows(NamedTuple):
    """Some rows and columns of a quantised matrix, in the form that is the same for all formats."""

    codes: Tensor  # (rows, columns) uint8, a byte for each weight
    scales: Tensor  # (rows, all groups of the matrix)
    zeros: Tensor | None  # the zero points, as uint8 in the shape of the scales; only the integer kinds have them


class StoredTensors:
    """A module's tensors in the checkpoint, by the rest of their names, such as "qweight".

    They are memory-mapped, so only the parts that are used get read. `used` has the names of those that were taken.
    """

    def __init__(
        self, module: str, tensors: Mapping[str, Tensor], shape: tuple[int, ...], device: torch.device
    ) -> None:
        self.module = module
        self.tensors = tensors
        self.device = device
        self.outputs, self.inputs = shape
        self.used: set[str] = set()

    def take(self, name: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        """The tensor of this name. It must have one of these dtypes, and one of these shapes if any are given."""
        tensor = self.tensors.get(name)
        if tensor is None or tensor.dtype not in dtypes or (shapes and tensor.shape not in shapes):
            found = "is missing" if tensor is None else f"is {tensor.dtype} of shape {tuple(tensor.shape)}"
            wanted = f"{dtypes[0]} of shape {shapes[0]}" if shapes else dtypes[0]
            raise ModelError(f"{self.module}.{name} {found}; config.json and its quantization_config call for {wanted}")
        self.used.add(name)
        return tensor

    def groups(self, size: int, name: str = "") -> Tensor:
        """Each column's group, as (inputs,): from the act-order index of this name, or else `size` columns in turn."""
        if name in self.tensors:
            index = self.take(name, (torch.int32, torch.int64), (self.inputs,))
            if index.min() >= 0 and index.max() < math.ceil(self.inputs / size):
                return index.long()
            if (index != -1).any():  # compressed-tensors fills the index with -1 to say that there is none
                raise ModelError(f"{self.module}.{name} names groups that do not exist with a group size of {size}")
        return torch.arange(self.inputs) // size

    def unpack(self, words: Tensor, bits: int, part: slice, order: tuple[int, ...] = ()) -> Tensor:
        """Unpacks the codes in `part` of each row of words, as (rows, codes) uint8.

        A word's first code is in its lowest bits, unless `order` says where each one lies.
        """
        per_word = 32 // bits
        needed_words = words[:, part.start // per_word : math.ceil(part.stop / per_word)].to(self.device)
        codes = needed_words.flatten().contiguous().view(torch.uint8)
        if bits == 4:
            codes = nibbles(codes)
        codes = codes.view(-1, per_word)
        if order:
            codes = codes[:, order]
        skipped = part.start % per_word
        return codes.view(len(words), -1)[:, skipped : skipped + part.stop - part.start]


@dataclass(frozen=True)
class QuantizedReader:
    """Reads any rows and columns of one quantised matrix, a few rows at a time, whatever its format."""

    kind: str  # a key of BITS
    device: torch.device
    groups: Tensor  # (inputs,): each column's group
    read: Callable[[slice, slice], UnpackedRows]  # takes the rows and the columns
    rounding: torch.dtype = torch.float32  # `dense` rounds the weights to this dtype on their way

    def quantized(self, rows: range, columns: range) -> QuantizedWeight:
        """These rows and columns, as the kernels take them."""
        return concatenate(list(self._pieces(rows, columns)))

    def dense(self, rows: range, columns: range, dtype: torch.dtype) -> Tensor:
        """The weights that the codes stand for, as (rows, columns), with the columns in their original order."""

        def dequantize(piece: QuantizedWeight) -> Tensor:
            if piece.input_order is None:
                return piece.dequantize()
            # Adding undoes the sorting, and the zeros of the padding do no harm to the column that they land on.
            weights = piece.scales.new_zeros(len(piece), len(columns))
            return weights.index_add_(1, piece.input_order, piece.dequantize())

        return torch.cat([dequantize(piece).to(self.rounding).to(dtype) for piece in self._pieces(rows, columns)])

    def _pieces(self, rows: range, columns: range) -> Iterator[QuantizedWeight]:
        column_slice = slice(columns.start, columns.stop)
        rows_at_once = max(1, PIECE // len(self.groups))
        permutation = ColumnPermutation(self.groups[column_slice].to(self.device))
        for first in rows[::rows_at_once]:
            row_slice = slice(first, min(first + rows_at_once, rows.stop))
            yield permutation.pack(self.kind, *self.read(row_slice, column_slice))


def open_matrix(stored: StoredTensors, quant_config: QuantizationConfig) -> QuantizedReader | None:
    """A reader for the module's matrix, or None if it stays unquantised.

    The tensors decide that and not the config, since the libraries' lists of skipped modules are not complete.
    """
    module_scheme = quant_config.scheme(stored.module)
    scheme = module_scheme or quant_config.default_scheme
    weight = stored.tensors.get("weight")
    is_float = weight is not None and weight.dtype in FLOATS
    if scheme.format == "dense":  # --quantize
        has_shape = weight is not None and weight.shape == (stored.outputs, stored.inputs)
        return quantize(stored, module_scheme) if module_scheme and is_float and has_shape else None
    if is_float and "weight.absmax" not in stored.tensors:  # bitsandbytes may keep its codes in a tensor of floats
        return None
    return FORMATS[scheme.format](stored, scheme)


def _awq(stored: StoredTensors, scheme: QuantScheme) -> QuantizedReader:
    """AWQ's GEMM format: the matrix is transposed, and both codes and zero points are packed along the outputs."""
    group_size = scheme.group_size(stored.inputs)
    num_words = math.ceil(stored.outputs / 8)
    num_groups = math.ceil(stored.inputs / group_size)
    codes = stored.take("qweight", (torch.int32,), (stored.inputs, num_words))
    zeros = stored.take("qzeros", (torch.int32,), (num_groups, num_words))
    scales = stored.take("scales", FLOATS, (num_groups, stored.outputs))

    def read(rows: slice, columns: slice) -> UnpackedRows:
        return UnpackedRows(
            codes=stored.unpack(codes[columns], bits=4, part=rows, order=AWQ_ORDER).T,
            scales=scales.T[rows].to(stored.device),
            zeros=stored.unpack(zeros, bits=4, part=rows, order=AWQ_ORDER).T,
        )

    return QuantizedReader(scheme.kind, stored.device, stored.groups(group_size), read)


def _gptq(stored: StoredTensors, scheme: QuantScheme) -> QuantizedReader:
    """GPTQ: the matrix is transposed. Codes are packed along the inputs, and zero points along the outputs."""
    group_size = scheme.group_size(stored.inputs)
    bits = BITS[scheme.kind]
    num_groups = math.ceil(stored.inputs / group_size)
    codes = stored.take("qweight", (torch.int32,), (math.ceil(stored.inputs * bits / 32), stored.outputs))
    zeros = stored.take("qzeros", (torch.int32,), (num_groups, math.ceil(stored.outputs * bits / 32)))
    scales = stored.take("scales", FLOATS, (num_groups, stored.outputs))
    if scheme.format == "gptq":
        # Unlike gptq_v2, this format stores each zero point less 1. A zero point of 0 then borrows from its neighbour
        # in the word, so the ones are added back to whole words.
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)

    def read(rows: slice, columns: slice) -> UnpackedRows:
        return UnpackedRows(
            codes=stored.unpack(codes.T[rows], bits, columns),
            scales=scales.T[rows].to(stored.device),
            zeros=stored.unpack(zeros, bits, rows).T,
        )

    return QuantizedReader(scheme.kind, stored.device, stored.groups(group_size, "g_idx"), read)


def _fp8_or_compressed_tensors(stored: StoredTensors, scheme: QuantScheme) -> QuantizedReader:
    """Codes are bytes or packed words. There is a scale for the whole matrix, or for each row, group or block."""
    outputs = stored.outputs
    inputs = stored.inputs
    bits = BITS[scheme.kind]
    device = stored.device
    # Despite its name, weight_scale_inv multiplies the codes just as weight_scale does.
    scale_name = "weight_scale_inv" if "weight_scale_inv" in stored.tensors else "weight_scale"
    if scheme.blocks_assumed and stored.take(scale_name, SCALES).shape in ((), (1,), (1, 1), (outputs,), (outputs, 1)):
        scheme = replace(scheme, group=0, block_rows=1)
    group_size = scheme.group_size(inputs)
    num_groups = math.ceil(inputs / group_size)
    is_integer = scheme.kind != "fp8"

    shapes: list[tuple[int, ...]] = [(math.ceil(outputs / scheme.block_rows), num_groups)]
    if not scheme.group:  # one scale for each row, or one for the whole matrix
        shapes += [(outputs,), (), (1,), (1, 1)]
    scales = stored.take(scale_name, SCALES, *shapes).reshape(-1, num_groups)
    rows_per_scale = scheme.block_rows if len(scales) > 1 else outputs

    if scheme.format == "words":
        codes = stored.take("weight_packed", (torch.int32,), (outputs, math.ceil(inputs * bits / 32)))
        if stored.take("weight_shape", (torch.int64, torch.int32), (2,)).tolist() != [outputs, inputs]:
            raise ModelError(f"{stored.module}.weight_shape is not the {(outputs, inputs)} that config.json calls for")
    else:
        codes = stored.take("weight", (torch.int8 if is_integer else torch.float8_e4m3fn,), (outputs, inputs))

    # In memory, integer codes and zero points are unsigned, so this is added to those that are stored with a sign.
    sign_offset = 1 << (bits - 1) if is_integer else 0
    zeros = torch.tensor(sign_offset, dtype=torch.uint8).expand(scales.shape)
    zero_point = stored.tensors.get("weight_zero_point")
    if is_integer and zero_point is not None and zero_point.dtype == torch.int32:  # packed along the outputs
        words = stored.take("weight_zero_point", (torch.int32,), (math.ceil(len(scales) * bits / 32), num_groups))
        zeros = stored.unpack(words.T, bits, slice(0, len(scales))).T
    elif is_integer and (zero_point is not None or not scheme.symmetric):
        signed = stored.take("weight_zero_point", (torch.int8,), tuple(stored.tensors[scale_name].shape))
        zeros = signed.view(scales.shape).view(torch.uint8) + sign_offset
    elif zero_point is not None and not zero_point.float().any():  # FP8 may have zero points, if they are all 0
        stored.used.add("weight_zero_point")

    def read(rows: slice, columns: slice) -> UnpackedRows:
        if scheme.format == "words":
            unpacked = stored.unpack(codes[rows], bits, columns)
        else:
            unpacked = codes[rows, columns].to(device).view(torch.uint8) + sign_offset
        scale_rows = torch.arange(rows.start, rows.stop) // rows_per_scale
        return UnpackedRows(
            codes=unpacked,
            scales=scales.index_select(0, scale_rows).float().to(device),
            zeros=zeros[scale_rows].to(device) if is_integer else None,
        )

    return QuantizedReader(scheme.kind, device, stored.groups(group_size, "weight_g_idx"), read)


def _bitsandbytes4(stored: StoredTensors, scheme: QuantScheme) -> QuantizedReader:
    """NF4 and FP4. The matrix is flattened and divided into blocks with a scale each, so a block can span two rows."""
    inputs = stored.inputs
    num_weights = stored.outputs * stored.inputs
    state_name = f"weight.quant_state.bitsandbytes__{scheme.kind}"  # a tensor that holds the bytes of a JSON object
    codes = stored.take("weight", (torch.uint8, *FLOATS)).flatten().view(torch.uint8)
    try:
        state = json.loads(stored.take(state_name, (torch.uint8,)).numpy().tobytes())
        block_size = state["blocksize"]
        nested_block_size = state.get("nested_blocksize")
        num_blocks = math.ceil(num_weights / block_size)
        nested_offset = float(state["nested_offset"]) if nested_block_size else 0
        # PEFT takes DoRA's norms of a projection in the dtype that it was quantised from.
        rounding = NAMED_FLOATS[state["dtype"]] if stored.module.endswith("_proj") else torch.float32
        if state["shape"] != [stored.outputs, inputs] or len(codes) != math.ceil(num_weights / 2):
            raise ValueError(f"{len(codes)} bytes for shape {state['shape']}, not {[stored.outputs, inputs]}")
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise ModelError(f"{stored.module}.{state_name} does not fit config.json: {error!r}") from None
    # The stored levels are not read, since bitsandbytes too takes them from the name of the type.
    stored.take("weight.quant_map", FLOATS, (16,))
    absmax = stored.take("weight.absmax", (torch.uint8,) if nested_block_size else FLOATS, (num_blocks,))
    if nested_block_size:  # double quantisation: the scales are codes too, with levels and scales of their own
        nested_levels = stored.take("weight.nested_quant_map", FLOATS, (256,)).float()
        num_nested_blocks = math.ceil(num_blocks / nested_block_size)
        nested_scales = stored.take("weight.nested_absmax", FLOATS, (num_nested_blocks,)).float()
    group_size = math.gcd(scheme.group_size(inputs), block_size)  # so that a group lies in one row and in one block

    def read(rows: slice, columns: slice) -> UnpackedRows:
        first = rows.start * inputs
        end = rows.stop * inputs
        packed = codes[first // 2 : math.ceil(end / 2)].to(stored.device)
        swapped = (packed << 4) | (packed >> 4)  # bitsandbytes puts the first code in a byte's high half
        unpacked = nibbles(swapped)[first % 2 :][: end - first].view(-1, inputs)
        blocks = torch.arange(first, end, group_size).view(-1, inputs // group_size) // block_size  # (rows, groups)
        scales = absmax[blocks]
        if nested_block_size:
            scales = nested_levels[scales.int()] * nested_scales[blocks // nested_block_size] + nested_offset
        return UnpackedRows(codes=unpacked[:, columns], scales=scales.to(stored.device), zeros=None)

    return QuantizedReader(scheme.kind, stored.device, stored.groups(group_size), read, rounding=rounding)


def _bitsandbytes8(stored: StoredTensors, scheme: QuantScheme) -> QuantizedReader:
    """LLM.int8(): signed bytes, and in SCB the largest magnitude of each row, for which the code 127 stands."""
    codes = stored.take("weight", (torch.int8,), (stored.outputs, stored.inputs))
    absmax = stored.take("SCB", FLOATS, (stored.outputs,))
    if "weight_format" in stored.tensors and stored.take("weight_format", (torch.uint8,)).any():
        raise ModelError(
            f"{stored.module}.weight_format is one of an old GPU's tilings; save it with a newer bitsandbytes"
        )

    def read(rows: slice, columns: slice) -> UnpackedRows:
        scales = (absmax[rows, None].float() / 127).to(stored.device)
        return UnpackedRows(
            codes=codes[rows, columns].to(stored.device).view(torch.uint8) + 128,
            scales=scales,
            zeros=torch.full_like(scales, 128, dtype=torch.uint8),
        )

    return QuantizedReader(scheme.kind, stored.device, stored.groups(stored.inputs), read)


def mxfp4(stored: StoredTensors, scheme: QuantScheme | None = None) -> QuantizedReader:
    """A block is 16 bytes of codes, the low half first. Its scale is a power of two, stored as the exponent + 127."""
    shape = (stored.outputs, stored.inputs // MXFP4_BLOCK)
    blocks = stored.take("blocks", (torch.uint8,), (*shape, MXFP4_BLOCK // 2)).flatten(1)
    exponents = stored.take("scales", (torch.uint8,), shape)

    def read(rows: slice, columns: slice) -> UnpackedRows:
        codes = nibbles(blocks[rows].to(stored.device))[:, columns]
        return UnpackedRows(codes, scales=(exponents[rows].to(stored.device).float() - 127).exp2(), zeros=None)

    return QuantizedReader("mxfp4", stored.device, stored.groups(MXFP4_BLOCK), read)


def quantize(stored: StoredTensors, scheme: QuantScheme) -> QuantizedReader:
    """Quantises a matrix of floats while it is read, by rounding to the nearest level as bitsandbytes does.

    It always reads whole rows and whole blocks, so that a shard's slice gets the scales that the whole matrix would.
    """
    weight = stored.tensors["weight"]
    inputs = stored.inputs
    kind = scheme.kind
    group_size = scheme.group_size(inputs)
    num_groups = math.ceil(inputs / group_size)
    # A block is the weights that share a scale. Those of nf4 and fp4 run on from one row into the next.
    blocks_span_rows = kind in LEVELS
    block_size = scheme.group if blocks_span_rows else group_size
    groups_per_block = block_size // group_size
    row_step = groups_per_block  # after this many rows, a row and a block end together

    def read(rows: slice, columns: slice) -> UnpackedRows:
        first = rows.start // row_step * row_step
        stop = math.ceil(rows.stop / row_step) * row_step
        weights = weight[first:stop].to(stored.device)
        if kind == "int8":  # bitsandbytes' int8 starts from float16
            weights = weights.half()
        weights = weights.float()
        unblocked = weights.view(1, -1) if blocks_span_rows else weights
        height, width = unblocked.shape
        blocks = F.pad(unblocked, (0, -width % block_size)).view(height, -1, block_size)
        codes, block_scales = _quantize_blocks(blocks, kind)
        codes = codes.flatten(1)[:, :width].reshape(weights.shape)
        scales = block_scales.repeat_interleave(groups_per_block)[: len(weights) * num_groups].view(len(weights), -1)
        wanted = slice(rows.start - first, rows.stop - first)
        zeros = None
        if kind.startswith("int"):
            zeros = torch.full_like(scales[wanted], 1 << (BITS[kind] - 1), dtype=torch.uint8)
        return UnpackedRows(codes=codes[wanted, columns], scales=scales[wanted], zeros=zeros)

    groups = stored.groups(group_size)
    if scheme.act_order:  # only with --load-format dummy, whose weights should cost as much time as a checkpoint's
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    return QuantizedReader(kind, stored.device, groups, read)


def _quantize_blocks(blocks: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Absmax quantisation of (..., block size) floats. Returns uint8 codes of that shape, and (..., 1) scales."""
    absmax = blocks.abs().amax(-1, keepdim=True).clamp_(min=1e-30)
    if kind in LEVELS:
        sorted_levels, codes = levels(kind, blocks.device).sort()
        midpoints = (sorted_levels[:-1] + sorted_levels[1:]) / 2
        nearest = torch.bucketize(blocks * (1 / absmax), midpoints, out_int32=True)
        return codes.to(torch.uint8)[nearest], absmax
    if kind == "fp8":
        scales = absmax / torch.finfo(torch.float8_e4m3fn).max
        return (blocks / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales
    zero_point = 1 << (BITS[kind] - 1)
    largest_value = zero_point - 1
    return (blocks * (largest_value / absmax)).round_().add_(zero_point).to(torch.uint8), absmax / largest_value


# The reader for each `QuantScheme.format`.
FORMATS: dict[str, Callable[[StoredTensors, QuantScheme], QuantizedReader]] = {
    "awq": _awq,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "bytes": _fp8_or_compressed_tensors,
    "words": _fp8_or_compressed_tensors,
    "bitsandbytes4": _bitsandbytes4,
    "bitsandbytes8": _bitsandbytes8,
    "mxfp4": mxfp4,
}
