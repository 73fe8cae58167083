"""The base model's weights, packed into the panels that `source.matmul` and `source.quantized` stream."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.config.quantization import BITS, RUN
from lorafleet_shard.kernels.cpu import library, target
from lorafleet_shard.kernels.cpu.library import Kernel
from lorafleet_shard.kernels.cpu.thread_pool import ThreadPool
from lorafleet_shard.quantization.weight import LEVELS, QuantizedWeight

PACKED_ROWS = 2048  # at a time, since copies of a whole head would be outside the memory budget
FLOAT16_TOP = 15  # it holds every magnitude below 2 to this power
MOST_SCALING = 24  # as a power of two, which leaves float32's sums all the range that they need
BLOCK_BYTES = 192 << 10  # the inputs of a block of tokens, which should stay in a core's own cache
LEAST_BLOCK_TOKENS = 48  # each block reads all the weights again
JOBS_PER_THREAD = 4  # so that the others can make up for a thread that is slow


@dataclass(frozen=True)
class Panels:
    """A matrix as a kernel reads it."""

    kernel: Kernel
    weights: Tensor  # (panels, ...)
    width: int  # its columns, a multiple of RUN
    input_order: Tensor | None  # (width,) int32: the input that each column multiplies; None if in order
    decoding: tuple[Tensor | float | None, ...]  # the kernel's last arguments, which say what the weights stand for


class PanelMatmul:
    """The CPU's `Matmul`, x @ weight.T + bias. It repacks the weight into panels, each a few outputs wide."""

    def __init__(self, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> None:
        panels = _pack_quantized(weight) if isinstance(weight, QuantizedWeight) else _pack_unquantized(weight)
        self.panels = panels
        self._inputs = panels.width if panels.input_order is None else int(panels.input_order.max()) + 1
        self._outputs = len(weight)
        self._bias = None if bias is None else bias.float().contiguous()
        self._gather = None if panels.input_order is None else library.load("matmul.gather")
        self._thread_pool = ThreadPool()

    def __call__(self, x: Tensor) -> Tensor:
        y = self.launch(
            self._thread_pool, x.float().contiguous(), lambda *shape: torch.empty(shape, dtype=torch.float32)
        )
        return y.to(x.dtype)

    def launch(self, thread_pool: ThreadPool, x: Tensor, empty: Callable[[int, int], Tensor]) -> Tensor:
        """`x` is contiguous float32, and `empty` gives memory of that kind."""
        tokens, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"the product takes {self._inputs} inputs, not {inputs}")
        panels = self.panels
        width = self.panels.width
        y = empty(tokens, self._outputs)
        if self._gather:
            arranged = empty(tokens, width)
            thread_pool.launch(
                self._gather, min(tokens, thread_pool.size), x, arranged, tokens, inputs, panels.input_order, width
            )
            x = arranged
        blocks = math.ceil(tokens / max(LEAST_BLOCK_TOKENS, BLOCK_BYTES // (x.itemsize * width)))
        shares = min(len(panels.weights), thread_pool.size * JOBS_PER_THREAD)
        thread_pool.launch(
            panels.kernel, blocks * shares, x, y, tokens, width, self._outputs, blocks,
            panels.weights, self._bias, *panels.decoding,
        )  # fmt: skip
        return y


def linear_method(weight: Tensor | QuantizedWeight, bias: Tensor | None) -> PanelMatmul:
    return PanelMatmul(weight, bias)


def _pack_unquantized(weight: Tensor) -> Panels:
    """In 16 bits, if that changes no weight."""
    inputs = weight.shape[1]
    panel = target.current().panel
    filler = -inputs % RUN  # weights of zero, which may meet any input
    input_order = F.pad(torch.arange(inputs, dtype=torch.int32), (0, filler)) if filler else None
    dtype, scale = _exact_storage(weight)
    packed = torch.empty(math.ceil(len(weight) / panel), inputs + filler, panel, dtype=dtype)
    for rows, panels in zip(weight.split(PACKED_ROWS), packed.split(PACKED_ROWS // panel), strict=True):
        plain = _panels(F.pad((rows.float() * scale).to(dtype), (0, filler)))
        panels.copy_(torch.stack(plain.chunk(2, 2), 3).flatten(2) if dtype == torch.bfloat16 else plain)
    kernel = library.load("matmul.matmul", str(dtype).removeprefix("torch."))
    return Panels(kernel=kernel, weights=packed, width=inputs + filler, input_order=input_order, decoding=(1 / scale,))


def _pack_quantized(weight: QuantizedWeight) -> Panels:
    codes = weight.codes
    zeros = weight.zeros
    groups = weight.scales.shape[1]
    if weight.kind == "int8" and zeros is not None:  # signed, so that little cancels when the zero is taken away
        codes = codes ^ 128
        zeros = zeros ^ 128
    if BITS[weight.kind] == 4:
        codes = codes.view(torch.int32)
    table = _level_table(weight.kind) if weight.kind in LEVELS else None
    runs = torch.full([groups], weight.width // groups // RUN) if weight.groups is None else weight.groups.bincount()
    group_ends = (RUN * runs.cumsum(0)).int()
    return Panels(
        kernel=library.load("quantized.matmul", weight.kind if table is None else "levels"),
        weights=_panels(codes),
        width=weight.width,
        input_order=weight.input_order,
        decoding=(_panels(weight.scales), None if zeros is None else _panels(zeros), table, group_ends, groups),
    )


def _level_table(kind: str) -> Tensor:
    """The 16 values, then the first byte of each, the second of each, and so on."""
    values = torch.tensor(LEVELS[kind], dtype=torch.float32).view(torch.uint8)
    return torch.cat([values, values.view(-1, 4).T.flatten()])


def _panels(matrix: Tensor) -> Tensor:
    """(outputs, columns) to (panels, columns, outputs of a panel). The last panel is filled up with zeros."""
    panel = target.current().panel
    padded = F.pad(matrix, (0, 0, 0, -len(matrix) % panel))
    return padded.reshape(len(padded) // panel, panel, matrix.shape[1]).mT.contiguous()


def _exact_storage(weight: Tensor) -> tuple[torch.dtype, float]:
    """The quickest type that holds every weight exactly, and a power of two to multiply them by first.

    float16 widens more cheaply than bfloat16. Scaled to the top of its range, it nearly always holds a bfloat16 matrix.
    """
    if not weight.numel():  # one shard's share of a narrow layer
        return weight.dtype, 1.0
    choices = [(torch.bfloat16, 1.0)]
    if target.current().converts_float16:
        _, exponent = math.frexp(max(abs(float(bound)) for bound in weight.aminmax()))
        choices.insert(0, (torch.float16, 2.0 ** min(FLOAT16_TOP - exponent, MOST_SCALING)))
    elif weight.dtype == torch.float16:  # its budget has no room for float32
        return torch.float16, 1.0
    for dtype, scale in choices:
        parts = (rows.float() for rows in weight.split(PACKED_ROWS))
        if all(torch.equal((rows * scale).to(dtype).float().div_(scale), rows) for rows in parts):
            return dtype, scale
    return weight.dtype, 1.0
