"""The base model's matrix products on a CPU. Decode reads every weight once, so their layout decides its speed.

The packing operators are private to PyTorch or missing on some processors, so each is tried before it is used.
"""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.kernels import Product
from lorafleet_shard.kernels.cpu import quantised
from lorafleet_shard.quantised.packed import Packed

LINE_ERROR = 5e-7  # relative; about what a long sum in float32 loses anyway
CHECKED_ROWS = 2048  # at a time, since copies of a whole head would be outside the memory budget


def multiplier(weight: Tensor | Packed, bias: Tensor | None) -> Product:
    if isinstance(weight, Packed):
        return quantised.multiplier(weight, bias)
    if weight.dtype == torch.float32:
        for pack in [_half_weights] * _fits_float16(weight) + [_full_weights]:
            with contextlib.suppress(AttributeError, RuntimeError):
                product = pack(weight, bias)
                product(weight[:1])
                return product
    return lambda x: F.linear(x, weight, bias)


def _fits_float16(weight: Tensor) -> bool:
    """To within float32's own rounding, as the weights of a checkpoint in 16 bits do.

    Each row and column is also judged alone: a small one may feed large weights, or meet large inputs.
    """
    errors, sizes = torch.zeros(2, weight.shape[1])  # squared, by column
    for rows in weight.split(CHECKED_ROWS):
        error, size = (rows - rows.half()).square_(), rows.square()
        if not (error.sum(1) <= LINE_ERROR**2 * size.sum(1)).all():
            return False
        errors += error.sum(0)
        sizes += size.sum(0)
    whole = errors.sum() < torch.finfo(torch.float32).eps ** 2 * sizes.sum()  # false if both overflow
    return bool(whole and (errors <= LINE_ERROR**2 * sizes).all())


def _half_weights(weight: Tensor, bias: Tensor | None) -> Product:
    """FBGEMM stores float16, and widens it as it reads. Inputs, products and sums stay in float32."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    linear = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: linear(x, packed)


def _full_weights(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear(x, packed, bias, "none", [], "")
