"""The base model's weights, packed into the panels that the `matmul` kernel streams. See `source.formats`."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.kernels.cpu import library, target
from lorafleet_shard.kernels.cpu.team import Team
from lorafleet_shard.quantised.packed import LEVELS, Packed, levels
from lorafleet_shard.quantised.schemes import BITS, RUN

PACKED_ROWS = 2048  # at a time, since copies of a whole head would be outside the memory budget
BLOCK_BYTES = 192 << 10  # the inputs of a block of tokens, which should stay in a core's own cache
LEAST_BLOCK_TOKENS = 48  # each block reads all the weights again
JOBS_PER_THREAD = 4  # for large products, so that the others can make up for a thread that is slow
SMALL_PRODUCT = 1 << 24  # multiplications. Below it, a job's cold start costs more than waiting for a slow thread


class Matmul:
    """x @ weight.T + bias. Plain weights take 16 bits each if that changes none of them."""

    def __init__(self, weight: Tensor | Packed, bias: Tensor | None) -> None:
        self.outputs = len(weight)
        self._team = Team()
        self._bias = None if bias is None else _panels(bias.float()[:, None])
        self._scales = self._zeros = self._levels = self._order = None
        if isinstance(weight, Packed):
            self.format = self._take_quantised(weight)
        else:
            self.format = self._take_plain(weight)
        self._width = int(self._group_ends[-1])
        self._inputs = self._width if self._order is None else int(self._order.max()) + 1
        self._matmul = library.load("matmul.matmul", self.format)
        self._gather = None if self._order is None else library.load("matmul.gather")

    def __call__(self, x: Tensor) -> Tensor:
        y = self.launch(self._team, x.float().contiguous(), lambda *shape: torch.empty(shape, dtype=torch.float32))
        return y.to(x.dtype)

    def launch(self, team: Team, x: Tensor, empty: Callable[[int, int], Tensor]) -> Tensor:
        """`x` is contiguous float32, and `empty` gives memory of that kind."""
        tokens, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"the product takes {self._inputs} inputs, not {inputs}")
        y = empty(tokens, self.outputs)
        if self._gather:
            arranged = empty(tokens, self._width)
            team.launch(self._gather, min(tokens, team.threads), x, arranged, tokens, inputs, self._order, self._width)
            x = arranged
        blocks = math.ceil(tokens / max(LEAST_BLOCK_TOKENS, BLOCK_BYTES // (x.itemsize * self._width)))
        is_small = tokens * self._width * self.outputs < SMALL_PRODUCT
        shares = min(len(self._panels), team.threads if is_small else team.threads * JOBS_PER_THREAD)
        team.launch(
            self._matmul, blocks * shares, x, y, tokens, self._width, self.outputs, blocks,
            self._panels, self._bias, len(self._group_ends), self._group_ends, self._scales, self._zeros, self._levels,
        )  # fmt: skip
        return y

    def _take_plain(self, weight: Tensor) -> str:
        inputs, panel = weight.shape[1], target.current().panel
        filler = -inputs % RUN
        if filler:  # weights of zero, which may meet any input
            self._order = F.pad(torch.arange(inputs, dtype=torch.int32), (0, filler))
        self._group_ends = torch.tensor([inputs + filler], dtype=torch.int32)
        dtype = _narrowest_exact_type(weight)
        self._panels = torch.empty(math.ceil(len(weight) / panel), inputs + filler, panel, dtype=dtype)
        for rows, panels in zip(weight.split(PACKED_ROWS), self._panels.split(PACKED_ROWS // panel), strict=True):
            plain = _panels(F.pad(rows.to(dtype), (0, filler)))
            if dtype == torch.bfloat16:
                plain = torch.stack(plain.chunk(2, 2), 3).flatten(2)
            panels.copy_(plain)
        return str(dtype).removeprefix("torch.")

    def _take_quantised(self, weight: Packed) -> str:
        groups = weight.scales.shape[1]
        runs = torch.full([groups], weight.width // groups // RUN) if weight.groups is None else weight.groups.bincount()
        self._group_ends = (RUN * runs.cumsum(0)).int()
        self._order = weight.order
        self._panels = _panels(weight.codes.view(torch.int32) if BITS[weight.kind] == 4 else weight.codes)
        self._scales = _panels(weight.scales)
        self._zeros = None if weight.zeros is None else _panels(weight.zeros)
        if weight.kind not in LEVELS:
            return weight.kind
        self._levels = levels(weight.kind, weight.codes.device)
        return "levels"


def multiplier(weight: Tensor | Packed, bias: Tensor | None) -> Matmul:
    return Matmul(weight, bias)


def _panels(matrix: Tensor) -> Tensor:
    """(outputs, columns) to (panels, columns, outputs of a panel). The last panel is filled up with zeros."""
    panel = target.current().panel
    padded = F.pad(matrix, (0, 0, 0, -len(matrix) % panel))
    return padded.reshape(-1, panel, matrix.shape[1]).mT.contiguous()


def _narrowest_exact_type(weight: Tensor) -> torch.dtype:
    """A checkpoint that was saved in 16 bits goes back to them."""
    if weight.dtype != torch.float32:
        return weight.dtype
    for dtype in torch.bfloat16, torch.float16:
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in weight.split(PACKED_ROWS)):
            return dtype
    return torch.float32
