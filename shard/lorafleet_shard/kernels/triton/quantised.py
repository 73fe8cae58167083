"""Products with packed weights on a GPU. Few tokens meet the codes in registers; many share a dequantised copy.

PyTorch's own 4-bit product takes only bfloat16 and evenly spaced levels, in a layout that a GEMM cannot use.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_shard.config.quantization import BITS, RUN
from lorafleet_shard.config.quantized_sizes import TRITON_TILE
from lorafleet_shard.kernels import Matmul
from lorafleet_shard.kernels.triton.quantised_tiles import FUSED_TOKENS, choose_tile, grid
from lorafleet_shard.quantization.packed import LEVELS, Packed, levels

VECTOR_ROWS = 8
SUMMED_ROWS = 512
DEQUANTISED_ROWS = 16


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


@triton.jit
def _store(
    total: tl.tensor, y: tl.tensor, partials: tl.tensor, bias: tl.tensor, n: tl.tensor, token: tl.tensor,
    N: int, tokens: int,
) -> None:  # fmt: skip
    """`total` is (rows, tokens). One of several splits goes to `partials`, and a whole sum to `y`."""
    at = token * N + n
    live = (token < tokens) & (n < N)
    if tl.num_programs(2) > 1:
        tl.store(partials + tl.program_id(2) * tokens * N + at, total, live)
    else:
        if bias is not None:
            total += tl.load(bias + n, n < N, 0.0)
        tl.store(y + at, total.to(y.dtype.element_ty), live)


@triton.jit(do_not_specialize=["N", "tokens"])
def packed_matrix(
    x: tl.tensor, y: tl.tensor, partials: tl.tensor, bias: tl.tensor, N: int, tokens: int,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, table: tl.tensor, groups: tl.tensor,
    K: tl.constexpr, GROUPS: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (token tiles, row tiles, splits of K).

    The weights are the left operand, since an H100's matrix units want 64 rows there and take few on the right.
    Each half of the tokens has a `dot` of its own. Triton then shares out only the rows among the warps. With a single
    `dot`, it shares out the tokens too on other NVIDIA cards, and up to four warps dequantise the same weights.
    """
    early = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS // 2)[None, :]
    late = early + TOKENS // 2
    n = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(n, N - 1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    TURNS: tl.constexpr = (K + TILE - 1) // TILE
    early_total = tl.zeros((ROWS, TOKENS // 2), tl.float32)
    late_total = tl.zeros((ROWS, TOKENS // 2), tl.float32)
    for turn in range(split * TURNS // splits, (split + 1) * TURNS // splits):
        value, scale = _tile(codes, scales, zeros, table, groups, row, turn * TILE, K, GROUPS, BITS, SPAN, TILE)
        weight = tl.reshape((value * scale[:, :, None]).to(x.dtype.element_ty), (ROWS, TILE))
        k = turn * TILE + tl.arange(0, TILE)[:, None]
        early_inputs = tl.load(x + early * K + k, (early < tokens) & (k < K), 0.0)
        late_inputs = tl.load(x + late * K + k, (late < tokens) & (k < K), 0.0)
        early_total = tl.dot(weight, early_inputs, early_total, input_precision="ieee")
        late_total = tl.dot(weight, late_inputs, late_total, input_precision="ieee")
    _store(early_total, y, partials, bias, n[:, None], early, N, tokens)
    _store(late_total, y, partials, bias, n[:, None], late, N, tokens)


@triton.jit(do_not_specialize=["N", "splits"])
def sum_splits(
    partials: tl.tensor, y: tl.tensor, bias: tl.tensor, N: int, splits: int, ROWS: tl.constexpr
) -> None:  # fmt: skip
    """From (splits, tokens, N) to (tokens, N). Unlike atomic adds, it gives the same sum in every run."""
    n = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    at = tl.program_id(0) * N + n
    total = tl.zeros((ROWS,), tl.float32)
    for split in range(splits):
        total += tl.load(partials + split * tl.num_programs(0) * N + at, n < N, 0.0)
    if bias is not None:
        total += tl.load(bias + n, n < N, 0.0)
    tl.store(y + at, total.to(y.dtype.element_ty), n < N)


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


def multiplier(weight: Packed, bias: Tensor | None) -> Matmul:
    rows = len(weight)
    width = weight.width
    bits = BITS[weight.kind]
    groups = weight.scales.shape[1]
    table = levels(weight.kind, weight.codes.device) if weight.kind in LEVELS else None
    span = math.gcd(width // groups, 128 // bits) if weight.groups is None else RUN  # at most a 16-byte load
    tensors = (weight.codes.view(torch.int32), weight.scales, weight.zeros, table, weight.groups)
    packed = (*tensors, width, groups, bits, span)
    widest_tile = max(32, triton.next_power_of_2(width))

    def one_token(x: Tensor, y: Tensor) -> None:
        columns = min(widest_tile, 4096 // bits)
        packed_vector[(triton.cdiv(rows, VECTOR_ROWS),)](x, y, bias, rows, *packed, VECTOR_ROWS, columns)

    def fused(x: Tensor, y: Tensor) -> None:
        tokens = len(x)
        tile = choose_tile(tokens, x.itemsize)
        programs = grid(tile, tokens, rows, width)
        splits = programs[2]
        # One split writes no partial sums. It is given other float32s, so that it needs no variant of its own.
        partials = x.new_empty(splits, tokens, rows, dtype=torch.float32) if splits > 1 else weight.scales
        shape = (tile.rows, min(widest_tile, tile.columns), tile.tokens)
        packed_matrix[programs](x, y, partials, bias, rows, tokens, *packed, *shape, num_warps=tile.warps)
        if splits > 1:
            sum_splits[tokens, triton.cdiv(rows, SUMMED_ROWS)](partials, y, bias, rows, splits, SUMMED_ROWS)

    def through_copy(x: Tensor, y: Tensor) -> None:
        height = min(rows, max(1, TRITON_TILE // width))
        columns = min(widest_tile, 256)
        dense = x.new_empty(height, width)
        for start in range(0, rows, height):
            size = min(height, rows - start)
            programs = (triton.cdiv(size, DEQUANTISED_ROWS), triton.cdiv(width, columns))
            dequantise[programs](dense, start, size, *packed, DEQUANTISED_ROWS, columns)
            torch.mm(x, dense[:size].T, out=y[:, start : start + size])
        if bias is not None:
            y += bias

    def product(x: Tensor) -> Tensor:
        x = weight.arrange(x)
        y = x.new_empty(len(x), rows)
        if len(x) == 1:
            one_token(x, y)
        elif len(x) <= FUSED_TOKENS:
            fused(x, y)
        else:
            through_copy(x, y)
        return y

    return product
