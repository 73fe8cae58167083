"""The CPU's `LinearMethod`: packs the base model's weights for the GEMM kernels, and launches those.

As in BLIS, a weight is packed into panels. A panel holds the weights of a few consecutive outputs, input by input, so
that a kernel reads memory in order. The kernels are `source.matmul` and `source.quantized`.
"""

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

# Rows are packed this many at a time, since temporary copies of a whole LM head would be outside the memory budget.
PACKING_ROWS = 2048
FLOAT16_MAX_EXPONENT = 15  # float16 holds every magnitude below 2 to this power
MAX_SCALE_EXPONENT = 24  # weights are scaled by at most 2 to this power, so that the float32 sums keep enough range
# Tokens are multiplied in blocks (cache blocking), whose inputs should stay in a core's own cache.
TOKEN_BLOCK_BYTES = 192 << 10
MIN_BLOCK_TOKENS = 48  # blocks must not be too many, since each reads all the weights again
JOBS_PER_THREAD = 4  # for each block, so that the other threads can make up for one that is slow


@dataclass(frozen=True)
class Panels:
    """A packed weight, with the kernel that multiplies by it."""

    kernel: Kernel
    weights: Tensor  # (panels, columns or words of codes, outputs in a panel)
    width: int  # the weight's columns, padded to a multiple of RUN
    input_order: Tensor | None  # (width,) int32: the input that each column multiplies; None if in order
    # The kernel's last arguments, such as scales and zero points, by which it turns what is stored into weights.
    decoding: tuple[Tensor | float | None, ...]


class PanelMatmul:
    """The CPU's `Matmul`, x @ weight.T + bias. It repacks the weight into panels, each a few outputs wide."""

    def __init__(self, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> None:
        panels = _pack_quantized(weight) if isinstance(weight, QuantizedWeight) else _pack_unquantized(weight)
        self.panels = panels
        self._inputs = panels.width if panels.input_order is None else int(panels.input_order.max()) + 1
        self._outputs = len(weight)
        self.bias = None if bias is None else bias.float().contiguous()
        self._gather = None if panels.input_order is None else library.load("matmul.gather")
        self._thread_pool = ThreadPool()

    def __call__(self, x: Tensor) -> Tensor:
        """For callers outside `CpuKernels`, such as the LM head: takes any dtype, and allocates its result."""
        y = self.launch(self._thread_pool, x.float().contiguous(), _empty_float32)
        return y.to(x.dtype)

    def launch(self, thread_pool: ThreadPool, x: Tensor, empty: Callable[[int, int], Tensor]) -> Tensor:
        """From contiguous float32 (tokens, inputs) to (tokens, outputs). `empty` allocates such tensors by shape."""
        tokens, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"the product takes {self._inputs} inputs, not {inputs}")
        panels = self.panels
        width = panels.width
        y = empty(tokens, self._outputs)
        x = self.order_inputs(thread_pool, x, empty)
        block_tokens = max(MIN_BLOCK_TOKENS, TOKEN_BLOCK_BYTES // (x.itemsize * width))
        token_blocks = math.ceil(tokens / block_tokens)
        jobs_per_block = min(len(panels.weights), thread_pool.size * JOBS_PER_THREAD)  # a job has a panel or more
        thread_pool.launch(
            panels.kernel, token_blocks * jobs_per_block,
            x, y, tokens, width, self._outputs, token_blocks, panels.weights, self.bias, *panels.decoding,
        )  # fmt: skip
        return y

    def order_inputs(self, thread_pool: ThreadPool, x: Tensor, empty: Callable[[int, int], Tensor]) -> Tensor:
        """Where the weight's columns were reordered or padded, the inputs must be too."""
        if not self._gather:
            return x
        tokens, inputs = x.shape
        panels = self.panels
        gathered = empty(tokens, panels.width)
        jobs = min(tokens, thread_pool.size)
        thread_pool.launch(self._gather, jobs, x, gathered, tokens, inputs, panels.input_order, panels.width)
        return gathered


def linear_method(weight: Tensor | QuantizedWeight, bias: Tensor | None) -> PanelMatmul:
    """The CPU's `LinearMethod`."""
    return PanelMatmul(weight, bias)


def _empty_float32(tokens: int, width: int) -> Tensor:
    return torch.empty(tokens, width, dtype=torch.float32)


def _pack_unquantized(weight: Tensor) -> Panels:
    """Packs an (outputs, inputs) weight, in 16 bits if that changes no value. Decode is bound by reading it."""
    outputs, inputs = weight.shape
    panel_outputs = target.current().panel
    padding = -inputs % RUN
    width = inputs + padding
    # The columns of padding are zeros, so it does no harm that they multiply input 0.
    input_order = F.pad(torch.arange(inputs, dtype=torch.int32), (0, padding)) if padding else None
    dtype, scale = _choose_exact_storage(weight)
    packed = torch.empty(math.ceil(outputs / panel_outputs), width, panel_outputs, dtype=dtype)
    for rows, destination in zip(weight.split(PACKING_ROWS), packed.split(PACKING_ROWS // panel_outputs), strict=True):
        panels = _to_panels(F.pad((rows.float() * scale).to(dtype), (0, padding)))
        if dtype == torch.bfloat16:
            # The kernel wants a panel's two halves of outputs interleaved; see `source.matmul`.
            panels = torch.stack(panels.chunk(2, dim=2), dim=3).flatten(2)
        destination.copy_(panels)
    kernel = library.load("matmul.matmul", str(dtype).removeprefix("torch."))
    return Panels(kernel=kernel, weights=packed, width=width, input_order=input_order, decoding=(1 / scale,))


def _pack_quantized(weight: QuantizedWeight) -> Panels:
    """Packs the codes, the scales and the zero points into panels, in the layout that `source.codes` describes."""
    codes = weight.codes
    zeros = weight.zeros
    groups = weight.scales.shape[1]
    if weight.kind == "int8" and zeros is not None:
        # Flipping the top bit makes them signed. The sums then stay small, so subtracting the zero point loses little.
        codes = codes ^ 128
        zeros = zeros ^ 128
    if BITS[weight.kind] == 4:
        codes = codes.view(torch.int32)  # the eight codes of a run stay together, as one word
    levels = _level_table(weight.kind) if weight.kind in LEVELS else None
    if weight.groups is None:
        runs_per_group = torch.full([groups], weight.width // groups // RUN)
    else:
        runs_per_group = weight.groups.bincount()
    group_ends = (RUN * runs_per_group.cumsum(0)).int()  # (groups,): the column at which each group stops
    zero_points = None if zeros is None else _to_panels(zeros)
    return Panels(
        kernel=library.load("quantized.matmul", weight.kind if levels is None else "levels"),
        weights=_to_panels(codes),
        width=weight.width,
        input_order=weight.input_order,
        decoding=(_to_panels(weight.scales), zero_points, levels, group_ends, groups),
    )


def _level_table(kind: str) -> Tensor:
    """The lookup table of NF4 or FP4, as 128 bytes, in two forms for different processors' shuffles.

    The 16 float32 values come first. Then comes the first byte of each, the second byte of each, and so on.
    """
    values = torch.tensor(LEVELS[kind], dtype=torch.float32).view(torch.uint8)
    return torch.cat([values, values.view(-1, 4).T.flatten()])


def _to_panels(matrix: Tensor) -> Tensor:
    """From (outputs, columns) to (panels, columns, outputs in a panel). The last panel is padded with zeros."""
    panel_outputs = target.current().panel
    padded = F.pad(matrix, (0, 0, 0, -len(matrix) % panel_outputs))
    return padded.reshape(len(padded) // panel_outputs, panel_outputs, matrix.shape[1]).mT.contiguous()


def _choose_exact_storage(weight: Tensor) -> tuple[torch.dtype, float]:
    """The quickest type that holds every weight exactly, and a power of two to multiply them by first.

    float16 converts to float32 more cheaply than bfloat16 does, if the processor has an instruction for it. And once a
    bfloat16 matrix is scaled to the top of float16's range, float16 nearly always holds it.
    """
    if not weight.numel():  # a shard's share of a narrow layer may be empty
        return weight.dtype, 1.0
    choices = [(torch.bfloat16, 1.0)]
    if target.current().converts_float16:
        largest = max(abs(float(bound)) for bound in weight.aminmax())
        _, exponent = math.frexp(largest)
        scale = 2.0 ** min(FLOAT16_MAX_EXPONENT - exponent, MAX_SCALE_EXPONENT)
        choices.insert(0, (torch.float16, scale))
    elif weight.dtype == torch.float16:  # it converts slowly here, but the memory budget has no room for float32
        return torch.float16, 1.0
    for dtype, scale in choices:
        if all(_survives_round_trip(rows.float(), dtype, scale) for rows in weight.split(PACKING_ROWS)):
            return dtype, scale
    return weight.dtype, 1.0


def _survives_round_trip(values: Tensor, dtype: torch.dtype, scale: float) -> bool:
    """Whether float32 values come back exactly after being scaled and stored in this type."""
    stored = (values * scale).to(dtype)
    return torch.equal(stored.float().div_(scale), values)
