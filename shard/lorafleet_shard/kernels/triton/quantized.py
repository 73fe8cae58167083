"""Matrix products with quantised weights on a GPU (weight-only quantisation).

For a few tokens, the kernels dequantise in registers as they multiply. For many, the weight is dequantised into a dense
copy, a band of rows at a time, for an ordinary GEMM. PyTorch's own 4-bit product would not do: it takes only bfloat16
and evenly spaced levels, in a layout that a GEMM cannot use.

The weight is (N, K), and each element is its code's value times its group's scale. The kernels share these arguments:

codes:         (N, K * CODE_BITS / 32) int32, with the first code of a word in its lowest bits
scales:        (N, GROUPS) float32, or for MXFP4 their exponents as uint8
zeros:         (N, GROUPS) uint8, the zero points of INT4 and INT8, or None
codebook:      (16,) float32, the values of the codes of NF4 and FP4, or None; with no `zeros` either, codes are FP8
chunk_groups:  (K / CHUNK,) int32, each chunk's group, or None if all groups are equally wide
CHUNK:         a number of consecutive columns that always share a scale
bias:          (N,), or None
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorafleet_shard.config.quantization import BITS, RUN
from lorafleet_shard.config.quantized_sizes import TRITON_TILE
from lorafleet_shard.kernels import Matmul
from lorafleet_shard.kernels.triton.quantized_tiles import FUSED_TOKENS, choose_tile, grid
from lorafleet_shard.quantization.weight import LEVELS, QuantizedWeight, levels

VECTOR_ROWS = 8  # the rows of the weight in one program of `packed_vector`
SUMMED_ROWS = 512  # of `sum_splits`
DEQUANTIZED_ROWS = 16  # of `dequantize`


@triton.jit
def _biased_float(code: tl.tensor, CODE_BITS: tl.constexpr) -> tl.tensor:
    """2**CODE_BITS + code as a float32, by writing the code into the mantissa: GPUs are slow to convert integers."""
    return ((code << (23 - CODE_BITS)) | ((127 + CODE_BITS) << 23)).to(tl.float32, bitcast=True)


@triton.jit
def unpack_tile(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, codebook: tl.tensor, chunk_groups: tl.tensor,
    rows: tl.tensor, first_column: tl.tensor,
    K: tl.constexpr, GROUPS: tl.constexpr, CODE_BITS: tl.constexpr, CHUNK: tl.constexpr, TILE_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Loads and unpacks TILE_K columns of these rows of the weight, which is `values * scale[:, :, None]`.

    Returns `values` as (rows, chunks, CHUNK) and `scale` as (rows, chunks), both in float32.
    """
    CODES_PER_WORD: tl.constexpr = 32 // CODE_BITS
    rows = rows[:, None].to(tl.int64)
    word_columns = first_column // CODES_PER_WORD + tl.arange(0, TILE_K // CODES_PER_WORD)[None, :]
    words = tl.load(codes + rows * (K // CODES_PER_WORD) + word_columns, word_columns < K // CODES_PER_WORD, 0)
    # Unlike a broadcast, interleaving keeps a word's codes in the thread that loaded it.
    code = tl.interleave(words, words >> 16)
    code = tl.interleave(code, code >> 8)
    if CODE_BITS == 4:
        code = tl.interleave(code, code >> 4)
    code = tl.reshape(code & (2**CODE_BITS - 1), (rows.shape[0], TILE_K // CHUNK, CHUNK))

    chunks = first_column // CHUNK + tl.arange(0, TILE_K // CHUNK)[None, :]
    chunk_mask = chunks < K // CHUNK
    row_offsets = rows * GROUPS
    groups = chunks // (K // GROUPS // CHUNK) if chunk_groups is None else tl.load(chunk_groups + chunks, chunk_mask, 0)
    group_offsets = row_offsets + groups
    scale = tl.load(scales + group_offsets, chunk_mask, 0)
    if scales.dtype.element_ty == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)

    if codebook is not None:
        # NF4, FP4 or MXFP4. A gather along one axis goes through shared memory, and needs no 64-bit addresses.
        flat_code = tl.reshape(code, (rows.shape[0] * TILE_K,))
        code_values = tl.load(codebook + tl.arange(0, 16))
        values = tl.reshape(tl.gather(code_values, flat_code, 0), code.shape)
    elif zeros is not None:
        # INT4 or INT8: the code minus its zero point, in which the two biases cancel.
        biased_code = _biased_float(code, CODE_BITS)
        zero_point = tl.load(zeros + group_offsets, chunk_mask, 0).to(tl.int32)
        values = biased_code - _biased_float(zero_point, CODE_BITS)[:, :, None]
    else:
        # FP8 (E4M3) goes through a float16's bits, since older GPUs and AMD's lack this type. Adding the sign bit to
        # itself moves it up one place, and the factor of 256 makes up for the float16's larger exponent bias.
        float16_bits = ((code + (code & 128)) << 7).to(tl.uint16)
        values = float16_bits.to(tl.float16, bitcast=True).to(tl.float32)
        scale *= 256
    return values, scale


@triton.jit(do_not_specialize=["N"])
def packed_vector(
    x: tl.tensor, y: tl.tensor, bias: tl.tensor, N: int,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, codebook: tl.tensor, chunk_groups: tl.tensor,
    K: tl.constexpr, GROUPS: tl.constexpr, CODE_BITS: tl.constexpr, CHUNK: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """GEMV with fused dequantisation, for a single token, on which tensor cores would idle: y = weight @ x + bias.

    Grid: (tiles of TILE_N rows,).

    x:  (K,)
    y:  (N,)
    """
    outputs = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    rows = tl.minimum(outputs, N - 1)  # rows past the last read that one again, so the loads need no mask for them
    acc = tl.zeros((TILE_N, TILE_K // CHUNK), tl.float32)
    for first_column in tl.range(0, K, TILE_K, num_stages=3):
        values, scale = unpack_tile(
            codes, scales, zeros, codebook, chunk_groups, rows, first_column, K, GROUPS, CODE_BITS, CHUNK, TILE_K
        )
        columns = first_column + tl.arange(0, TILE_K)
        inputs = tl.reshape(tl.load(x + columns, columns < K, 0.0), (1, TILE_K // CHUNK, CHUNK))
        acc += tl.sum(values * inputs.to(tl.float32), 2) * scale
    total = tl.sum(acc, 1)
    if bias is not None:
        total += tl.load(bias + rows)
    tl.store(y + outputs, total.to(y.dtype.element_ty), outputs < N)


@triton.jit
def _store_outputs(
    acc: tl.tensor, y: tl.tensor, partials: tl.tensor, bias: tl.tensor, outputs: tl.tensor, tokens: tl.tensor,
    N: int, num_tokens: int,
) -> None:  # fmt: skip
    """Stores `acc`, which is (outputs, tokens): in `partials` if K is split, and otherwise in `y` with the bias."""
    offsets = tokens * N + outputs
    mask = (tokens < num_tokens) & (outputs < N)
    if tl.num_programs(2) > 1:
        tl.store(partials + tl.program_id(2) * num_tokens * N + offsets, acc, mask)
    else:
        if bias is not None:
            acc += tl.load(bias + outputs, outputs < N, 0.0)
        tl.store(y + offsets, acc.to(y.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["N", "num_tokens"])
def packed_matrix(
    x: tl.tensor, y: tl.tensor, partials: tl.tensor, bias: tl.tensor, N: int, num_tokens: int,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, codebook: tl.tensor, chunk_groups: tl.tensor,
    K: tl.constexpr, GROUPS: tl.constexpr, CODE_BITS: tl.constexpr, CHUNK: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr, TILE_TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Split-K GEMM with fused dequantisation: y = x @ weight.T + bias. With several splits, `sum_splits` finishes it.

    The weights are the left operand, since an H100's tensor cores want 64 rows there and take few on the right.
    Each half of the tokens has a `dot` of its own. Triton then shares out only the rows among the warps. With a single
    `dot`, it shares out the tokens too on other NVIDIA cards, and up to four warps dequantise the same weights.

    Grid: (tiles of TILE_TOKENS tokens, tiles of TILE_N rows, splits of K).

    x:         (num_tokens, K)
    y:         (num_tokens, N), written only if there is one split
    partials:  (splits, num_tokens, N) float32, written only if there are several
    """
    tokens1 = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS // 2)[None, :]
    tokens2 = tokens1 + TILE_TOKENS // 2
    outputs = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    rows = tl.minimum(outputs, N - 1)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    K_TILES: tl.constexpr = (K + TILE_K - 1) // TILE_K
    acc1 = tl.zeros((TILE_N, TILE_TOKENS // 2), tl.float32)
    acc2 = tl.zeros((TILE_N, TILE_TOKENS // 2), tl.float32)
    for k_tile in range(split * K_TILES // num_splits, (split + 1) * K_TILES // num_splits):
        first_column = k_tile * TILE_K
        values, scale = unpack_tile(
            codes, scales, zeros, codebook, chunk_groups, rows, first_column, K, GROUPS, CODE_BITS, CHUNK, TILE_K
        )
        weight = tl.reshape((values * scale[:, :, None]).to(x.dtype.element_ty), (TILE_N, TILE_K))
        columns = first_column + tl.arange(0, TILE_K)[:, None]
        inputs1 = tl.load(x + tokens1 * K + columns, (tokens1 < num_tokens) & (columns < K), 0.0)
        inputs2 = tl.load(x + tokens2 * K + columns, (tokens2 < num_tokens) & (columns < K), 0.0)
        acc1 = tl.dot(weight, inputs1, acc1, input_precision="ieee")
        acc2 = tl.dot(weight, inputs2, acc2, input_precision="ieee")
    _store_outputs(acc1, y, partials, bias, outputs[:, None], tokens1, N, num_tokens)
    _store_outputs(acc2, y, partials, bias, outputs[:, None], tokens2, N, num_tokens)


@triton.jit(do_not_specialize=["N", "num_splits"])
def sum_splits(
    partials: tl.tensor, y: tl.tensor, bias: tl.tensor, N: int, num_splits: int, TILE_N: tl.constexpr
) -> None:
    """The split-K reduction after `packed_matrix`, with the bias. Unlike atomic adds, it sums alike in every run.

    Grid: (tokens, tiles of TILE_N outputs).

    partials:  (num_splits, tokens, N) float32
    y:         (tokens, N)
    """
    outputs = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    offsets = tl.program_id(0) * N + outputs
    total = tl.zeros((TILE_N,), tl.float32)
    for split in range(num_splits):
        total += tl.load(partials + split * tl.num_programs(0) * N + offsets, outputs < N, 0.0)
    if bias is not None:
        total += tl.load(bias + outputs, outputs < N, 0.0)
    tl.store(y + offsets, total.to(y.dtype.element_ty), outputs < N)


@triton.jit(do_not_specialize=["first_row", "num_rows"])
def dequantize(
    out: tl.tensor, first_row: int, num_rows: int,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, codebook: tl.tensor, chunk_groups: tl.tensor,
    K: tl.constexpr, GROUPS: tl.constexpr, CODE_BITS: tl.constexpr, CHUNK: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr,
) -> None:  # fmt: skip
    """Writes weight[first_row : first_row + num_rows] as a dense matrix, for an ordinary GEMM.

    Grid: (tiles of TILE_N rows, tiles of TILE_K columns).

    out:  (num_rows, K)
    """
    out_rows = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    first_column = tl.program_id(1) * TILE_K
    rows = first_row + tl.minimum(out_rows, num_rows - 1)
    columns = first_column + tl.arange(0, TILE_K)[None, :]
    values, scale = unpack_tile(
        codes, scales, zeros, codebook, chunk_groups, rows, first_column, K, GROUPS, CODE_BITS, CHUNK, TILE_K
    )
    weight = tl.reshape((values * scale[:, :, None]).to(out.dtype.element_ty), (TILE_N, TILE_K))
    tl.store(out + out_rows[:, None] * K + columns, weight, (out_rows[:, None] < num_rows) & (columns < K))


def weight_arguments(weight: QuantizedWeight) -> tuple[Tensor | int | None, ...]:
    """Those that describe the weight to each kernel, from `codes` to `CHUNK`."""
    width = weight.width
    bits = BITS[weight.kind]
    groups = weight.scales.shape[1]
    codebook = levels(weight.kind, weight.codes.device) if weight.kind in LEVELS else None
    chunk = math.gcd(width // groups, 128 // bits) if weight.groups is None else RUN  # at most a 16-byte load
    tensors = (weight.codes.view(torch.int32), weight.scales, weight.zeros, codebook, weight.groups)
    return *tensors, width, groups, bits, chunk


def make_matmul(weight: QuantizedWeight, bias: Tensor | None) -> Matmul:
    """The function x -> x @ weight.T + bias, which chooses its kernels by the number of tokens."""
    rows = len(weight)
    width = weight.width
    bits = BITS[weight.kind]
    packed = weight_arguments(weight)
    widest_tile = max(32, triton.next_power_of_2(width))

    def fused_gemv(x: Tensor, y: Tensor) -> None:
        columns = min(widest_tile, 4096 // bits)
        packed_vector[(triton.cdiv(rows, VECTOR_ROWS),)](x, y, bias, rows, *packed, VECTOR_ROWS, columns)

    def fused_gemm(x: Tensor, y: Tensor) -> None:
        tokens = len(x)
        tile = choose_tile(tokens, x.itemsize)
        programs = grid(tile, tokens, rows, width)
        splits = programs[2]
        # One split writes no partial sums. It is given any float32 tensor, since None would compile a second variant.
        partials = x.new_empty(splits, tokens, rows, dtype=torch.float32) if splits > 1 else weight.scales
        shape = (tile.rows, min(widest_tile, tile.columns), tile.tokens)
        packed_matrix[programs](x, y, partials, bias, rows, tokens, *packed, *shape, num_warps=tile.warps)
        if splits > 1:
            sum_splits[tokens, triton.cdiv(rows, SUMMED_ROWS)](partials, y, bias, rows, splits, SUMMED_ROWS)

    def dense_gemm(x: Tensor, y: Tensor) -> None:
        height = min(rows, max(1, TRITON_TILE // width))
        columns = min(widest_tile, 256)
        dense = x.new_empty(height, width)
        for start in range(0, rows, height):
            size = min(height, rows - start)
            programs = (triton.cdiv(size, DEQUANTIZED_ROWS), triton.cdiv(width, columns))
            dequantize[programs](dense, start, size, *packed, DEQUANTIZED_ROWS, columns)
            torch.mm(x, dense[:size].T, out=y[:, start : start + size])
        if bias is not None:
            y += bias

    def product(x: Tensor) -> Tensor:
        x = weight.order_inputs(x)
        y = x.new_empty(len(x), rows)
        if len(x) == 1:
            fused_gemv(x, y)
        elif len(x) <= FUSED_TOKENS:
            fused_gemm(x, y)
        else:
            dense_gemm(x, y)
        return y

    return product
