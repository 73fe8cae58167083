"""Makes one matmul from the weights of fused projections, each of which may be quantised in another way, or not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.errors import ModelError
from lorafleet_shard.kernels import LinearMethod, Matmul
from lorafleet_shard.quantization.weight import QuantizedWeight, concatenate

# One count for each of a GPU's kernels and tiles, so that the check also compiles them all.
# With 200 tokens, `packed_matrix` takes more than one tile of them.
CHECKED_TOKENS = (1, 2, 20, 50, 100, 200, 300)
CHECKED_ROWS = 64
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.004, torch.bfloat16: 0.02}


@dataclass(frozen=True)
class ConcatenatedMatmul:
    """For fused projections that are stored in different formats: it runs a matmul for each, and joins the outputs."""

    matmuls: Sequence[Matmul]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([matmul(x) for matmul in self.matmuls], 1)


def fused_matmul(
    parts: Sequence[QuantizedWeight | Tensor],
    bias: Tensor | None,
    linear_method: LinearMethod,
    dtype: torch.dtype,
    checked: bool = True,
) -> Matmul:
    """The outputs are each part's in turn. Unless `checked`, a GPU's quantised matmuls are compiled but not judged."""
    runs: list[list[QuantizedWeight | Tensor]] = []
    for part in parts:
        if runs and _alike(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    biases = [None] * len(runs) if bias is None else bias.split([sum(map(len, run)) for run in runs])
    matmuls = [_make_matmul(run, own, linear_method, dtype, checked) for run, own in zip(runs, biases, strict=True)]
    return matmuls[0] if len(matmuls) == 1 else ConcatenatedMatmul(matmuls)


def check_matmul(
    matmul: Matmul, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype, strict: bool = True
) -> None:
    """Compares a quantised matmul with PyTorch's. The self-check cannot, since both of its sides use this matmul."""
    inputs = weight.width if weight.input_order is None else int(weight.input_order.max()) + 1
    device = weight.codes.device
    step = max(1, len(weight) // CHECKED_ROWS)
    generator = torch.Generator(device).manual_seed(0)
    rows = slice((len(weight) - 1) % step, None, step)  # of every part and tile, up to the last
    values = weight[rows].dequantize()
    for tokens in CHECKED_TOKENS:
        x = torch.randn(tokens, inputs, dtype=dtype, device=device, generator=generator)
        expected = F.linear(weight.order_inputs(x).float(), values) + (0 if bias is None else bias[rows])
        error = (matmul(x)[:, rows] - expected).norm()
        if strict and not error <= TOLERANCE[dtype] * expected.norm():
            raise ModelError(
                f"the self-check failed: with {tokens} tokens, the {weight.kind} kernel differs from plain PyTorch. "
                "Answers would be wrong. Try another --dtype, or other versions of PyTorch and Triton; "
                "--self-check skip starts the server without this check"
            )


def _make_matmul(
    run: list[QuantizedWeight | Tensor],
    bias: Tensor | None,
    linear_method: LinearMethod,
    dtype: torch.dtype,
    checked: bool,
) -> Matmul:
    if isinstance(run[0], Tensor):
        return linear_method(torch.cat(cast(list[Tensor], run)), bias)
    matmul = linear_method(weight := concatenate(cast(list[QuantizedWeight], run)), bias)
    if weight.codes.is_cuda:
        check_matmul(matmul, weight, bias, dtype, strict=checked)
    return matmul


def _alike(first: QuantizedWeight | Tensor, second: QuantizedWeight | Tensor) -> bool:
    if isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight):
        return first.can_concatenate(second)
    return isinstance(first, Tensor) and isinstance(second, Tensor)
