"""The kernels for quantised weights, against a float64 matmul with the dequantised matrix."""

from dataclasses import replace

import pytest
import torch

from lorafleet_shard.config.quantization import QuantScheme
from lorafleet_shard.errors import ModelError
from lorafleet_shard.kernels.cpu import matmul as cpu
from lorafleet_shard.kernels.triton.quantized_tiles import choose_tile, grid
from lorafleet_shard.models.linear import CHECKED_TOKENS, check_matmul, fused_matmul
from lorafleet_shard.quantization.formats import StoredTensors, quantize
from tests.support.stack import TRITON

# The kind, its group, the columns, and whether they are in act-order.
FORMS = {
    "int4": ("int4", 128, range(1280), False),
    "int4-act-order": ("int4", 32, range(1280), True),
    "int4-act-order-cut": ("int4", 128, range(100, 400), True),
    "int8-odd-width": ("int8", 0, range(3, 600), False),
    "nf4": ("nf4", 64, range(64, 256), False),
    "fp4-cut": ("fp4", 64, range(16, 200), False),
    "fp8": ("fp8", 128, range(640), False),
    "fp8-narrow": ("fp8", 0, range(8), False),
}
CASES = [
    ("cpu", torch.float32),
    ("cpu", torch.bfloat16),
    pytest.param("interpreter", torch.float32, marks=pytest.mark.interpreter),
    pytest.param("interpreter", torch.float16, marks=pytest.mark.interpreter),
    *(pytest.param("gpu", dtype, marks=pytest.mark.gpu) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
]


def make_weight(form, backend, rows=37, seed=0):
    """A QuantizedWeight, and the same numbers in float32."""
    kind, group, columns, act_order = FORMS[form]
    generator = torch.Generator().manual_seed(seed)
    where = torch.device("cuda" if backend == "gpu" else "cpu")
    weight = torch.randn(rows, 1280, generator=generator) * torch.rand(rows, 1, generator=generator) / 8
    matrix = quantize(StoredTensors("", {"weight": weight}, weight.shape, where), QuantScheme("dense", kind, group))
    if act_order:
        matrix = replace(matrix, groups=matrix.groups[torch.randperm(1280, generator=generator)])
    quantized = matrix.quantized(range(rows), columns)
    return quantized, matrix.dense(range(rows), columns, torch.float32)


def linear_method_of(backend):
    from lorafleet_shard.kernels.triton.backend import linear_method

    return cpu.linear_method if backend == "cpu" else linear_method


def assert_multiplies(matmul, weight, bias, dtype, token_counts):
    for tokens in token_counts:
        x = torch.randn(tokens, weight.shape[1], generator=torch.Generator().manual_seed(1)).to(weight.device, dtype)
        found = matmul(x)
        exact = x.double() @ weight.double().T + (0 if bias is None else bias)
        assert found.dtype == dtype
        assert (found - exact).norm() <= max(1e-6, torch.finfo(dtype).eps) * exact.norm(), tokens


@pytest.mark.parametrize(("backend", "dtype"), CASES)
@pytest.mark.parametrize("form", FORMS)
def test_a_matmul_loses_no_more_than_its_dtypes_rounding(form, backend, dtype, monkeypatch):
    quantized, weight = make_weight(form, backend)
    monkeypatch.setattr("lorafleet_shard.kernels.triton.quantized.TRITON_TILE", 20 * quantized.width)
    bias = torch.linspace(-1, 1, len(weight)).to(weight.device, dtype) if "cut" in form else None
    matmul = fused_matmul([quantized], bias, linear_method_of(backend), dtype)
    assert_multiplies(matmul, weight, bias, dtype, (1, 17, 70, 257))


@pytest.mark.parametrize(("backend", "dtype"), CASES[2:])
@pytest.mark.parametrize(
    ("tokens", "width", "splits"), [(2, 1056, 2), (32, 96, 1), (33, 1056, 2), (65, 2080, 2), (129, 96, 1), (256, 96, 1)]
)
def test_each_tile_gives_the_matmul_whether_its_columns_are_split_or_not(tokens, width, splits, backend, dtype):
    """No width is a multiple of a tile's, and the iterations do not divide evenly among the splits."""
    where = torch.device("cuda" if backend == "gpu" else "cpu")
    plain = torch.randn(131 if dtype.itemsize == 2 else 35, width, generator=torch.Generator().manual_seed(0)) / 8
    matrix = quantize(StoredTensors("", {"weight": plain}, plain.shape, where), QuantScheme("dense", "int4", 32))
    rows, columns = map(range, plain.shape)
    bias = torch.linspace(-1, 1, len(rows)).to(where, dtype)
    matmul = fused_matmul([matrix.quantized(rows, columns)], bias, linear_method_of(backend), dtype)
    assert grid(choose_tile(tokens, dtype.itemsize), tokens, *plain.shape)[2] == splits
    assert_multiplies(matmul, matrix.dense(rows, columns, torch.float32), bias, dtype, [tokens])


@pytest.mark.parametrize("backend", ["cpu", *TRITON])
def test_projections_that_are_quantised_differently_or_not_at_all_are_fused(backend):
    forms = [("int4", 0), ("int4", 1), ("int4-act-order", 2), ("int4-act-order", 3), ("int4", 4)]
    quantized, weights = zip(*(make_weight(form, backend, 8 + seed, seed) for form, seed in forms), strict=True)
    bias = torch.linspace(-1, 1, 50, device=weights[0].device)
    matmul = fused_matmul([*quantized[:4], weights[4]], bias, linear_method_of(backend), torch.float32)
    assert_multiplies(matmul, torch.cat(weights), bias, torch.float32, (1, 3))


def test_the_check_at_start_passes_a_right_matmul_and_stops_a_wrong_one():
    quantized, weight = make_weight("int4-act-order-cut", "cpu")
    check_matmul(lambda x: x @ weight.T, quantized, None, torch.float32)
    with pytest.raises(ModelError, match="with 50 tokens, the int4 kernel differs"):
        check_matmul(lambda x: x @ weight.T * (1.01 if len(x) == 50 else 1), quantized, None, torch.float32)


def test_the_check_at_start_names_the_way_past_it_and_then_still_runs_each_kernel():
    quantized, weight = make_weight("int4-act-order-cut", "cpu")
    token_counts = []

    def wrong(x):
        token_counts.append(len(x))
        return 2 * x @ weight.T

    check_matmul(wrong, quantized, None, torch.float32, strict=False)
    assert tuple(token_counts) == CHECKED_TOKENS
    with pytest.raises(ModelError, match="--self-check skip"):
        check_matmul(wrong, quantized, None, torch.float32)


def test_the_check_at_start_sees_a_fault_in_the_first_rows_of_a_tall_matrix():
    quantized, weight = make_weight("int4", "cpu", rows=1000)
    bias = torch.linspace(-1, 1, len(weight))
    check_matmul(lambda x: x @ weight.T + bias, quantized, bias, torch.float32)
    weight[:100] = 0
    with pytest.raises(ModelError, match="the int4 kernel differs"):
        check_matmul(lambda x: x @ weight.T + bias, quantized, bias, torch.float32)


@pytest.mark.interpreter
@pytest.mark.parametrize("tokens", [1, 20, 300])
def test_a_matmul_reads_no_value_from_the_device(tokens, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    launches = []
    monkeypatch.setattr(InterpretedFunction, "run", lambda kernel, *_, **__: launches.append(kernel))
    quantized, weight = make_weight("int4-act-order-cut", "cpu")
    quantized = replace(
        quantized, **{name: value.to("meta") for name, value in vars(quantized).items() if name != "kind"}
    )
    matmul = fused_matmul([quantized], None, linear_method_of("gpu"), torch.float32)
    assert matmul(torch.empty(tokens, weight.shape[1], device="meta")).shape == (tokens, len(weight))
    assert len(launches) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 20, 300])
@pytest.mark.parametrize("form", FORMS)
def test_a_matmul_replays_in_a_graph(form, tokens):
    quantized, weight = make_weight(form, "gpu")
    matmul = fused_matmul([quantized], None, linear_method_of("gpu"), torch.float16)
    x = weight.new_zeros(tokens, weight.shape[1], dtype=torch.float16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = matmul(x)

    def replayed(inputs):
        x.copy_(inputs)
        graph.replay()
        return y

    assert_multiplies(replayed, weight, None, torch.float16, [tokens])
