"""The GPU's quantised matmuls at a real model's sizes: their programs, their memory, their compiled code."""

import math
import os

import pytest
import torch

from lorafleet_shard.config.quantization import BITS, RUN, QuantScheme
from lorafleet_shard.config.quantized_sizes import matmul_scratch
from lorafleet_shard.kernels.triton.quantized_tiles import FUSED_TOKENS, choose_tile, grid
from lorafleet_shard.models.linear import CHECKED_TOKENS
from lorafleet_shard.quantization.weight import QuantizedWeight
from tests.support.compiling import assert_fits, compile_launches, end_warm_up

LLAMA_3_8B = {"qkv": (6144, 4096), "o": (4096, 4096), "gate and up": (28672, 4096), "down": (4096, 14336)}
FUSED_TOKEN_COUNTS = range(2, FUSED_TOKENS + 1)
# The kind, the columns in a group, and whether the groups are uneven, as act-order on several shards leaves them.
FORMS = {
    "int4": ("int4", 128, False),
    "int4-uneven": ("int4", 128, True),
    "nf4": ("nf4", 64, False),
    "int8": ("int8", 4096, False),
    "fp8": ("fp8", 128, False),
}
# A form takes seconds to compile, so each target has one unless all are asked for.
USUAL_FORM = {"sm_80": "int4-uneven", "sm_89": "fp8", "sm_90": "int4", "sm_120": "nf4", "gfx942": "int8"}


@pytest.mark.parametrize("projection", LLAMA_3_8B)
def test_every_projection_has_a_program_for_nearly_each_multiprocessor_of_an_h100(projection):
    programs = [
        math.prod(grid(choose_tile(tokens, 2), tokens, *LLAMA_3_8B[projection])) for tokens in FUSED_TOKEN_COUNTS
    ]
    assert min(programs) >= 128


def test_a_weight_is_dequantised_once_for_up_to_128_tokens_and_twice_for_up_to_256():
    for tokens in FUSED_TOKEN_COUNTS:
        tile = choose_tile(tokens, 2)
        passes, _, _ = grid(tile, tokens, *LLAMA_3_8B["down"])
        assert passes == (1 if tokens <= 128 else 2)
        assert passes * tile.tokens <= max(16, 2 * tokens)


@pytest.mark.parametrize("item", [2, 4])
@pytest.mark.parametrize(("rows", "width"), [*LLAMA_3_8B.values(), (1, 1024), (576, 1536), (8192, 28672)])
def test_the_partial_sums_fit_the_scratch_that_is_set_aside(rows, width, item):
    fixed, _ = matmul_scratch(QuantScheme("dense", "int4", 128), rows, range(width), width, item, True)
    for tokens in FUSED_TOKEN_COUNTS:
        _, _, splits = grid(choose_tile(tokens, item), tokens, rows, width)
        if splits > 1:
            assert 2 * (4 * splits * tokens * rows) <= fixed  # once in the graphs' memory, and once outside it


def quantized_on_meta(form, rows, width):
    kind, group, is_uneven = FORMS[form]
    with torch.device("meta"):
        scales = torch.empty(rows, width // group)
        return QuantizedWeight(
            kind,
            codes=torch.empty(rows, width * BITS[kind] // 8, dtype=torch.uint8),
            scales=scales,
            zeros=scales.to(torch.uint8) if kind.startswith("int") else None,
            input_order=None,
            groups=torch.empty(width // RUN, dtype=torch.int32) if is_uneven else None,
        )


def launch(target):
    """The check at start on a matrix that is split and one that is not, and then every count of tokens."""
    from lorafleet_shard.kernels.triton.quantized import make_matmul

    dtype = torch.float16 if target == "sm_80" else torch.bfloat16
    matmuls = []
    for form in FORMS if os.environ.get("CHECK_ALL_FORMS") else [USUAL_FORM[target]]:
        for rows, width in LLAMA_3_8B["o"], LLAMA_3_8B["gate and up"]:
            bias = torch.empty(rows, dtype=dtype, device="meta") if form == "int4-uneven" else None
            matmuls.append(make_matmul(quantized_on_meta(form, rows, width), bias))

    def multiply(counts):
        for matmul in matmuls:
            for tokens in counts:
                matmul(torch.empty(tokens, 4096, dtype=dtype, device="meta"))

    multiply(CHECKED_TOKENS)
    end_warm_up()
    multiply([*range(FUSED_TOKENS + 2), 512, 8192])


@pytest.mark.slow
def test_the_kernels_fit_each_gpu_and_none_compiles_after_the_check_at_start():
    for target, variants in compile_launches(launch).items():
        assert {variant.name for variant in variants} == {"packed_vector", "packed_matrix", "sum_splits", "dequantize"}
        assert_fits(target, variants)
