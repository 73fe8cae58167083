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

# The numbers of tokens that are checked. There is one for each of a GPU's quantised kernels and tile sizes, so that the
# check also compiles them all. With 200, the fused dequantise-and-multiply kernel takes several tiles of tokens.
CHECKED_TOKENS = (1, 2, 20, 50, 100, 200, 300)
CHECKED_ROWS = 64  # about how many of a matmul's outputs are compared
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.004, torch.bfloat16: 0.02}  # relative, of the error's norm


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
    """One matmul whose outputs are those of `parts`, concatenated. Each part is (outputs, inputs).

    On a GPU, a quantised matmul is run here to compile it. If `checked`, a wrong result also raises an error.
    """
    runs: list[list[QuantizedWeight | Tensor]] = []  # consecutive parts that can be one matrix
    for part in parts:
        if runs and _can_concatenate(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    biases = [None] * len(runs) if bias is None else bias.split([sum(map(len, run)) for run in runs])
    matmuls = [
        _make_matmul(run, run_bias, linear_method, dtype, checked=checked)
        for run, run_bias in zip(runs, biases, strict=True)
    ]
    return matmuls[0] if len(matmuls) == 1 else ConcatenatedMatmul(matmuls)


def check_matmul(
    matmul: Matmul, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype, strict: bool = True
) -> None:
    """Compares a quantised matmul with PyTorch's. The self-check cannot, since both of its sides use this matmul.

    Unless `strict`, a difference is ignored.
    """
    inputs = weight.width if weight.input_order is None else int(weight.input_order.max()) + 1
    device = weight.codes.device
    step = max(1, len(weight) // CHECKED_ROWS)
    generator = torch.Generator(device).manual_seed(0)
    rows = slice((len(weight) - 1) % step, None, step)  # spread over all parts and tiles, ending at the last row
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
    weight = concatenate(cast(list[QuantizedWeight], run))
    matmul = linear_method(weight, bias)
    if weight.codes.is_cuda:
        check_matmul(matmul, weight, bias, dtype, strict=checked)
    return matmul


def _can_concatenate(first: QuantizedWeight | Tensor, second: QuantizedWeight | Tensor) -> bool:
    if isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight):
        return first.can_concatenate(second)
    return isinstance(first, Tensor) and isinstance(second, Tensor)
