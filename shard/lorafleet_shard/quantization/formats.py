"""Reads any rows and columns of a matrix as each library stores it, or quantises them from a plain one."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.config.quantization import BITS, QuantizationConfig, QuantScheme
from lorafleet_shard.errors import ModelError
from lorafleet_shard.quantization.weight import LEVELS, ColumnPermutation, QuantizedWeight, concatenate, levels, nibbles

PIECE = 1 << 22  # weights that are unpacked at a time
NAMED_FLOATS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
FLOATS = tuple(NAMED_FLOATS.values())
AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight outputs lies

# A byte for each weight of the rows and columns; then, for those rows and every group, the scales and zero points.
Piece = tuple[Tensor, Tensor, Tensor | None]


class StoredTensors:
    """A module's tensors, by the rest of their names. They are mapped, so only the parts that are used get read."""

    def __init__(
        self, module: str, tensors: Mapping[str, Tensor], shape: tuple[int, ...], device: torch.device
    ) -> None:
        self.module = module
        self.tensors = tensors
        self.device = device
        self.outputs, self.inputs = shape
        self.used: set[str] = set()

    def take(self, name: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        """With one of these types, and one of these shapes if there are any."""
        tensor = self.tensors.get(name)
        if tensor is None or tensor.dtype not in dtypes or (shapes and tensor.shape not in shapes):
            found = "is missing" if tensor is None else f"is {tensor.dtype} of shape {tuple(tensor.shape)}"
            wanted = f"{dtypes[0]} of shape {shapes[0]}" if shapes else dtypes[0]
            raise ModelError(f"{self.module}.{name} {found}; config.json and its quantization_config call for {wanted}")
        self.used.add(name)
        return tensor

    def groups(self, size: int, name: str = "") -> Tensor:
        """Each column's group: from the tensor of this name, or else in order."""
        if name in self.tensors:
            index = self.take(name, (torch.int32, torch.int64), (self.inputs,))
            if index.min() >= 0 and index.max() < math.ceil(self.inputs / size):
                return index.long()
            if (index != -1).any():  # which is how compressed-tensors says that there is none
                raise ModelError(f"{self.module}.{name} names groups that do not exist with a group size of {size}")
        return torch.arange(self.inputs) // size

    def unpack(self, words: Tensor, bits: int, part: slice, places: tuple[int, ...] = ()) -> Tensor:
        """These of the codes that run along each row of int32 words, the lowest bits first."""
        each = 32 // bits
        cut = words[:, part.start // each : math.ceil(part.stop / each)].to(self.device)
        codes = cut.flatten().contiguous().view(torch.uint8)
        codes = (nibbles(codes) if bits == 4 else codes).view(-1, each)
        codes = codes[:, places] if places else codes
        return codes.view(len(words), -1)[:, part.start % each :][:, : part.stop - part.start]


@dataclass(frozen=True)
class QuantizedReader:
    """Reads any rows and columns of one quantised matrix, a few rows at a time, whatever its format."""

    kind: str
    device: torch.device
    groups: Tensor  # of each column
    read: Callable[[slice, slice], Piece]
    rounding: torch.dtype = torch.float32  # of `dense` alone

    def quantized(self, rows: range, columns: range) -> QuantizedWeight:
        return concatenate(list(self._pieces(rows, columns)))

    def dense(self, rows: range, columns: range, dtype: torch.dtype) -> Tensor:
        def restored(piece: QuantizedWeight) -> Tensor:
            if piece.input_order is None:
                return piece.dequantize()
            return piece.scales.new_zeros(len(piece), len(columns)).index_add_(1, piece.input_order, piece.dequantize())

        return torch.cat([restored(piece).to(self.rounding).to(dtype) for piece in self._pieces(rows, columns)])

    def _pieces(self, rows: range, columns: range) -> Iterator[QuantizedWeight]:
        across = slice(columns.start, columns.stop)
        height = max(1, PIECE // len(self.groups))
        arrangement = ColumnPermutation(self.groups[across].to(self.device))
        for first in rows[::height]:
            yield arrangement.pack(self.kind, *self.read(slice(first, min(first + height, rows.stop)), across))


def open_matrix(stored: StoredTensors, quant_config: QuantizationConfig) -> QuantizedReader | None:
    """None if it stays plain. The tensors decide that, since the libraries' lists of exceptions are not complete."""
    own = quant_config.scheme(stored.module)
    weight = stored.tensors.get("weight")
    scheme = own or quant_config.default_scheme
    plain = weight is not None and weight.dtype in FLOATS
    fits = weight is not None and weight.shape == (stored.outputs, stored.inputs)
    if scheme.format == "dense":
        return quantize(stored, own) if own and plain and fits else None
    if plain and "weight.absmax" not in stored.tensors:  # bitsandbytes may keep its codes in a tensor of floats
        return None
    return FORMATS[scheme.format](stored, scheme)


def _awq(stored: StoredTensors, scheme: QuantScheme) -> QuantizedReader:
    size = scheme.group_size(stored.inputs)
    words = math.ceil(stored.outputs / 8)
    count = math.ceil(stored.inputs / size)
    codes = stored.take("qweight", (torch.int32,), (stored.inputs, words))
    zeros = stored.take("qzeros", (torch.int32,), (count, words))
    scales = stored.take("scales", FLOATS, (count, stored.outputs))

    def read(rows: slice, columns: slice) -> Piece:
        own, zero = (stored.unpack(words, 4, rows, AWQ_PLACES).T for words in (codes[columns], zeros))
        return own, scales.T[rows].to(stored.device), zero

    return QuantizedReader(scheme.kind, stored.device, stored.groups(size), read)


def _gptq(stored: StoredTensors, scheme: QuantScheme) -> QuantizedReader:
    size = scheme.group_size(stored.inputs)
    bits = BITS[scheme.kind]
    count = math.ceil(stored.inputs / size)
    codes = stored.take("qweight", (torch.int32,), (math.ceil(stored.inputs * bits / 32), stored.outputs))
    zeros = stored.take("qzeros", (torch.int32,), (count, math.ceil(stored.outputs * bits / 32)))
    scales = stored.take("scales", FLOATS, (count, stored.outputs))
    if scheme.format == "gptq":  # each is stored less one; a zero point of 0 borrows from its neighbour in the word
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)

    def read(rows: slice, columns: slice) -> Piece:
        own = stored.unpack(codes.T[rows], bits, columns)
        return own, scales.T[rows].to(stored.device), stored.unpack(zeros, bits, rows).T

    return QuantizedReader(scheme.kind, stored.device, stored.groups(size, "g_idx"), read)


def _scaled(stored: StoredTensors, scheme: QuantScheme) -> QuantizedReader:
    """FP8 and compressed-tensors: bytes or packed words, with scales for the whole, rows, groups or blocks."""
    outputs = stored.outputs
    inputs = stored.inputs
    bits = BITS[scheme.kind]
    device = stored.device
    size = scheme.group_size(inputs)
    integer = scheme.kind != "fp8"
    grid = (math.ceil(outputs / scheme.block_rows), math.ceil(inputs / size))
    shapes = [grid] if scheme.group else [grid, (outputs,), (), (1,), (1, 1)]
    name = "weight_scale_inv" if "weight_scale_inv" in stored.tensors else "weight_scale"  # both multiply
    scales = stored.take(name, (*FLOATS, torch.float8_e8m0fnu), *shapes).reshape(-1, grid[1])
    if scheme.format == "words":
        codes = stored.take("weight_packed", (torch.int32,), (outputs, math.ceil(inputs * bits / 32)))
        if stored.take("weight_shape", (torch.int64, torch.int32), (2,)).tolist() != [outputs, inputs]:
            raise ModelError(f"{stored.module}.weight_shape is not the {(outputs, inputs)} that config.json calls for")
    else:
        codes = stored.take("weight", (torch.int8 if integer else torch.float8_e4m3fn,), (outputs, inputs))
    middle = 1 << bits - 1  # codes are kept from 0 up, so that is what signed ones gain
    zeros = torch.tensor(middle, dtype=torch.uint8).expand(scales.shape)
    if (found := stored.tensors.get("weight_zero_point")) is not None and found.dtype == torch.int32 and integer:
        words = stored.take("weight_zero_point", (torch.int32,), (math.ceil(len(scales) * bits / 32), grid[1]))
        zeros = stored.unpack(words.T, bits, slice(0, len(scales))).T
    elif integer and (found is not None or not scheme.symmetric):
        signed = stored.take("weight_zero_point", (torch.int8,), tuple(stored.tensors[name].shape))
        zeros = signed.view(scales.shape).view(torch.uint8) + middle
    elif found is not None and not found.float().any():
        stored.used.add("weight_zero_point")

    def read(rows: slice, columns: slice) -> Piece:
        if scheme.format == "words":
            own = stored.unpack(codes[rows], bits, columns)
        else:
            own = codes[rows, columns].to(device).view(torch.uint8) + middle * integer
        at = torch.arange(rows.start, rows.stop) // (scheme.block_rows if len(scales) > 1 else outputs)
        return own, scales.index_select(0, at).float().to(device), zeros[at].to(device) if integer else None

    return QuantizedReader(scheme.kind, device, stored.groups(size, "weight_g_idx"), read)


def _bitsandbytes4(stored: StoredTensors, scheme: QuantScheme) -> QuantizedReader:
    inputs = stored.inputs
    total = stored.outputs * stored.inputs
    name = f"weight.quant_state.bitsandbytes__{scheme.kind}"
    codes = stored.take("weight", (torch.uint8, *FLOATS)).flatten().view(torch.uint8)
    try:
        state = json.loads(stored.take(name, (torch.uint8,)).numpy().tobytes())
        block = state["blocksize"]
        nested = state.get("nested_blocksize")
        blocks = math.ceil(total / block)
        offset = float(state["nested_offset"]) if nested else 0
        # PEFT takes DoRA's norms of a projection in the dtype that it was quantised from.
        rounding = NAMED_FLOATS[state["dtype"]] if stored.module.endswith("_proj") else torch.float32
        if state["shape"] != [stored.outputs, inputs] or len(codes) != math.ceil(total / 2):
            raise ValueError(f"{len(codes)} bytes for shape {state['shape']}, not {[stored.outputs, inputs]}")
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise ModelError(f"{stored.module}.{name} does not fit config.json: {error!r}") from None
    stored.take("weight.quant_map", FLOATS, (16,))  # bitsandbytes itself goes by the type's name
    scales = stored.take("weight.absmax", (torch.uint8,) if nested else FLOATS, (blocks,))
    if nested:  # double quantisation: the scales are codes too
        table = stored.take("weight.nested_quant_map", FLOATS, (256,)).float()
        outer = stored.take("weight.nested_absmax", FLOATS, (math.ceil(blocks / nested),)).float()
    size = math.gcd(scheme.group_size(inputs), block)

    def read(rows: slice, columns: slice) -> Piece:
        first = rows.start * inputs
        end = rows.stop * inputs
        pairs = codes[first // 2 : math.ceil(end / 2)].to(stored.device)
        own = nibbles(pairs << 4 | pairs >> 4)[first % 2 :][: end - first]  # here the high half comes first
        at = torch.arange(first, end, size).view(-1, inputs // size) // block
        scale = table[scales[at].int()] * outer[at // nested] + offset if nested else scales[at]
        return own.view(-1, inputs)[:, columns], scale.to(stored.device), None

    return QuantizedReader(scheme.kind, stored.device, stored.groups(size), read, rounding=rounding)


def _bitsandbytes8(stored: StoredTensors, scheme: QuantScheme) -> QuantizedReader:
    codes = stored.take("weight", (torch.int8,), (stored.outputs, stored.inputs))
    largest = stored.take("SCB", FLOATS, (stored.outputs,))
    if "weight_format" in stored.tensors and stored.take("weight_format", (torch.uint8,)).any():
        raise ModelError(
            f"{stored.module}.weight_format is one of an old GPU's tilings; save it with a newer bitsandbytes"
        )

    def read(rows: slice, columns: slice) -> Piece:
        scales = (largest[rows, None].float() / 127).to(stored.device)
        own = codes[rows, columns].to(stored.device).view(torch.uint8) + 128
        return own, scales, torch.full_like(scales, 128, dtype=torch.uint8)

    return QuantizedReader(scheme.kind, stored.device, stored.groups(stored.inputs), read)


def quantize(stored: StoredTensors, scheme: QuantScheme) -> QuantizedReader:
    """Rounds to the nearest level, as bitsandbytes does. Whole rows are read, so that a cut has the whole's scales."""
    weight = stored.tensors["weight"]
    inputs = stored.inputs
    kind = scheme.kind
    size = scheme.group_size(inputs)
    block = scheme.group if kind in LEVELS else size
    together = block // size  # so many rows end where a block does

    def read(rows: slice, columns: slice) -> Piece:
        first = rows.start // together * together
        whole = weight[first : math.ceil(rows.stop / together) * together].to(stored.device)
        whole = (whole.half() if kind == "int8" else whole).float()  # bitsandbytes' int8 starts from float16
        lines = whole.view(1, -1) if kind in LEVELS else whole
        blocks = F.pad(lines, (0, -lines.shape[1] % block)).view(len(lines), -1, block)
        codes, scales = _rounded(blocks, kind)
        codes = codes.flatten(1)[:, : lines.shape[1]].reshape(whole.shape)
        scales = scales.repeat_interleave(together)[: len(whole) * math.ceil(inputs / size)].view(len(whole), -1)
        own = slice(rows.start - first, rows.stop - first)
        zeros = torch.full_like(scales[own], 1 << BITS[kind] - 1, dtype=torch.uint8)
        return codes[own, columns], scales[own], zeros if kind.startswith("int") else None

    groups = stored.groups(size)
    if scheme.act_order:  # only random weights have it; they should cost what a checkpoint's do
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    return QuantizedReader(kind, stored.device, groups, read)


def _rounded(blocks: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The codes, and each block's scale."""
    largest = blocks.abs().amax(-1, keepdim=True).clamp_(min=1e-30)
    if kind in LEVELS:
        rising, codes = levels(kind, blocks.device).sort()
        nearest = torch.bucketize(blocks * (1 / largest), (rising[:-1] + rising[1:]) / 2, out_int32=True)
        return codes.to(torch.uint8)[nearest], largest
    if kind == "fp8":
        scales = largest / torch.finfo(torch.float8_e4m3fn).max
        return (blocks / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales
    top = (1 << BITS[kind] - 1) - 1
    return (blocks * (top / largest)).round_().add_(top + 1).to(torch.uint8), largest / top


FORMATS: dict[str, Callable[[StoredTensors, QuantScheme], QuantizedReader]] = {
    "awq": _awq,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "bytes": _scaled,
    "words": _scaled,
    "bitsandbytes4": _bitsandbytes4,
    "bitsandbytes8": _bitsandbytes8,
}
