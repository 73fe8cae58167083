"""Products with packed weights on a GPU. Few tokens meet the codes in registers; many share a dequantised copy.

PyTorch's own 4-bit product takes only bfloat16 and evenly spaced levels, in a layout that a GEMM cannot use.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_shard.kernels import Product
from lorafleet_shard.quantised.packed import LEVELS, Packed, levels
from lorafleet_shard.quantised.schemes import BITS, RUN
from lorafleet_shard.quantised.sizes import TRITON_TILE

FUSED_TOKENS = 128


@triton.jit
def _offset(code: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """2**BITS + code, by writing a float's bits: GPUs are slow to convert integers."""
    return ((code << (23 - BITS)) | ((127 + BITS) << 23)).to(tl.float32, bitcast=True)


@triton.jit
def _tile(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, table: tl.tensor, groups: tl.tensor, row: tl.tensor,
    first: tl.tensor, K: tl.constexpr, GROUPS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """TILE columns, as spans that share a scale: values (rows, spans, SPAN), and scales (rows, spans)."""
    EACH: tl.constexpr = 32 // BITS
    row, word = row[:, None].to(tl.int64), first // EACH + tl.arange(0, TILE // EACH)[None, :]
    words = tl.load(codes + row * (K // EACH) + word, word < K // EACH, 0)
    # Unlike a broadcast, interleaving keeps a word's codes in the thread that loaded it.
    code = tl.interleave(words, words >> 16)
    code = tl.interleave(code, code >> 8)
    if BITS == 4:
        code = tl.interleave(code, code >> 4)
    code = tl.reshape(code & (2**BITS - 1), (row.shape[0], TILE // SPAN, SPAN))
    span = first // SPAN + tl.arange(0, TILE // SPAN)[None, :]
    live = span < K // SPAN
    at = row * GROUPS + (span // (K // GROUPS // SPAN) if groups is None else tl.load(groups + span, live, 0))
    scale = tl.load(scales + at, live, 0.0)
    if table is not None:  # a gather along one axis goes through shared memory, and needs no 64-bit addresses
        flat = tl.reshape(code, (row.shape[0] * TILE,))
        value = tl.reshape(tl.gather(tl.load(table + tl.arange(0, 16)), flat, 0), code.shape)
    elif zeros is not None:
        value = _offset(code, BITS) - _offset(tl.load(zeros + at, live, 0).to(tl.int32), BITS)[:, :, None]
    else:  # FP8 through a float16's bits, since older GPUs and AMD's lack this type
        value = ((code + (code & 128)) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        scale *= 256
    return value, scale


@triton.jit(do_not_specialize=["N"])
def packed_vector(
    x: tl.tensor, y: tl.tensor, bias: tl.tensor, N: int,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, table: tl.tensor, groups: tl.tensor,
    K: tl.constexpr, GROUPS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """For one token, where a matrix unit would idle."""
    n = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row, sums = tl.minimum(n, N - 1), tl.zeros((ROWS, TILE // SPAN), tl.float32)
    for first in tl.range(0, K, TILE, num_stages=3):
        value, scale = _tile(codes, scales, zeros, table, groups, row, first, K, GROUPS, BITS, SPAN, TILE)
        k = first + tl.arange(0, TILE)
        inputs = tl.reshape(tl.load(x + k, k < K, 0.0), (1, TILE // SPAN, SPAN))
        sums += tl.sum(value * inputs.to(tl.float32), 2) * scale
    total = tl.sum(sums, 1)
    if bias is not None:
        total += tl.load(bias + row)
    tl.store(y + n, total.to(y.dtype.element_ty), n < N)


@triton.jit(do_not_specialize=["N", "tokens"])
def packed_matrix(
    x: tl.tensor, y: tl.tensor, bias: tl.tensor, N: int, tokens: int,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, table: tl.tensor, groups: tl.tensor,
    K: tl.constexpr, GROUPS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    token, n = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row, total = tl.minimum(n, N - 1), tl.zeros((TOKENS, ROWS), tl.float32)
    for first in range(0, K, TILE):
        value, scale = _tile(codes, scales, zeros, table, groups, row, first, K, GROUPS, BITS, SPAN, TILE)
        k = first + tl.arange(0, TILE)[None, :]
        inputs = tl.load(x + token * K + k, (token < tokens) & (k < K), 0.0)
        weight = tl.reshape((value * scale[:, :, None]).to(inputs.dtype), (ROWS, TILE))
        total = tl.dot(inputs, tl.trans(weight), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + row)[None, :]
    tl.store(y + token * N + n[None, :], total.to(y.dtype.element_ty), (token < tokens) & (n[None, :] < N))


@triton.jit(do_not_specialize=["start", "N"])
def dequantise(
    out: tl.tensor, start: int, N: int,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, table: tl.tensor, groups: tl.tensor,
    K: tl.constexpr, GROUPS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """N rows, from row `start` on."""
    n, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * TILE
    row, k = start + tl.minimum(n, N - 1), first + tl.arange(0, TILE)[None, :]
    value, scale = _tile(codes, scales, zeros, table, groups, row, first, K, GROUPS, BITS, SPAN, TILE)
    weight = tl.reshape((value * scale[:, :, None]).to(out.dtype.element_ty), (ROWS, TILE))
    tl.store(out + n[:, None] * K + k, weight, (n[:, None] < N) & (k < K))


def multiplier(weight: Packed, bias: Tensor | None) -> Product:
    rows, width, bits, count = len(weight), weight.width, BITS[weight.kind], weight.scales.shape[1]
    table = levels(weight.kind, weight.codes.device) if weight.kind in LEVELS else None
    span = math.gcd(width // count, 128 // bits) if weight.groups is None else RUN  # at most a 16-byte load
    packed = (
        weight.codes.view(torch.int32),
        weight.scales,
        weight.zeros,
        table,
        weight.groups,
        width,
        count,
        bits,
        span,
    )
    wide, height = max(32, triton.next_power_of_2(width)), min(rows, max(1, TRITON_TILE // width))

    def product(x: Tensor) -> Tensor:
        x, tokens = weight.arrange(x), len(x)
        y = x.new_empty(tokens, rows)
        if tokens == 1:
            packed_vector[(triton.cdiv(rows, 8),)](x, y, bias, rows, *packed, 8, min(wide, 4096 // bits))
        elif tokens <= FUSED_TOKENS:
            each = 16 if tokens <= 32 else 64
            tile = min(wide, 256 // x.itemsize)  # so that it fits shared memory in float32 too
            packed_matrix[triton.cdiv(tokens, each), triton.cdiv(rows, 32)](
                x, y, bias, rows, tokens, *packed, 32, tile, each
            )
        else:
            dense, tile = x.new_empty(height, width), min(wide, 256)
            for start in range(0, rows, height):
                size = min(height, rows - start)
                dequantise[triton.cdiv(size, 16), triton.cdiv(width, tile)](dense, start, size, *packed, 16, tile)
                torch.mm(x, dense[:size].T, out=y[:, start : start + size])
            if bias is not None:
                y += bias
        return y

    return product
