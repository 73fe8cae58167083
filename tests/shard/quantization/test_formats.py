"""Each format's numbers and bytes, whole and cut, against the library that wrote it."""

import json

import pytest
import torch

from lorafleet_shard.config.quantization import parse_quantization
from lorafleet_shard.config.quantized_sizes import quantized_bytes
from lorafleet_shard.errors import ModelError
from lorafleet_shard.quantization.formats import StoredTensors, open_matrix
from tests.shard.quantization.checkpoints import NAMES, plain, read_back, stored_tensors, written

CUTS = [(range(5, 27), range(37, 90)), (range(9, 10), range(63, 66)), (range(16, 32), range(16, 96))]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("lorafleet_shard.quantization.formats.PIECE", 13 * 192)


def matrices(folder, flag="", change=None):
    """(name, scheme, matrix, shape) of each linear layer."""
    tensors = stored_tensors(folder)
    config = json.loads((folder / "config.json").read_text())
    found = parse_quantization(config.get("quantization_config", {}), flag)
    for name, layer in plain().base.named_modules():
        if isinstance(layer, torch.nn.Linear):
            own = {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}
            stored = StoredTensors(name, own | (change(own) if change else {}), layer.weight.shape, torch.device("cpu"))
            yield f"{name}.weight", found.scheme(name), open_matrix(stored, found), layer.weight.shape


def assert_holds(found, expected):
    """The matrices have the expected numbers, whole and in each of CUTS, and take the bytes that are counted."""
    seen = set()
    for name, scheme, matrix, (outputs, inputs) in found:
        assert name == "lm_head.weight" or (scheme is None) == (matrix is None), name
        if matrix is None:
            continue
        seen.add(name)
        whole = matrix.dense(range(outputs), range(inputs), torch.float32)
        torch.testing.assert_close(whole, expected[name], rtol=3e-7, atol=0)
        for rows, columns in [(range(outputs), range(inputs)), *CUTS] if scheme else ():
            assert torch.equal(matrix.dense(rows, columns, torch.float32), whole[rows][:, columns])
            tensors = [value for value in vars(matrix.quantized(rows, columns)).values() if torch.is_tensor(value)]
            real = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
            counted = quantized_bytes(scheme, len(rows), columns, inputs)
            if scheme.act_order and len(columns) < inputs:  # the count must allow for any order of the columns
                assert real <= counted
            else:
                assert real == counted
    assert seen == set(expected)


@pytest.mark.parametrize("name", NAMES)
def test_any_cut_has_the_numbers_that_the_library_reads_in_the_bytes_that_are_counted(name):
    assert_holds(matrices(written() / name), read_back(written() / name))


@pytest.mark.parametrize(
    ("flag", "name"), [("bitsandbytes-nf4", "nf4"), ("bitsandbytes", "int8"), ("fp8", "ct-fp8-channel")]
)
def test_quantising_while_loading_gives_the_numbers_of_the_librarys_own_checkpoint(flag, name):
    assert_holds(matrices(plain().folder, flag), read_back(written() / name))


@pytest.mark.parametrize("grid", [(2, 3), (256, 1), (1, 1)])
def test_fp8_without_a_block_size_has_the_blocks_that_its_scales_show(grid):
    codes = torch.randn(256, 384, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
    scales = torch.arange(1.0, 1 + grid[0] * grid[1]).view(grid)
    stored = StoredTensors("up_proj", {"weight": codes, "weight_scale_inv": scales}, codes.shape, torch.device("cpu"))
    matrix = open_matrix(stored, parse_quantization({"quant_method": "fp8"}, ""))
    expected = codes.float() * torch.kron(scales, torch.ones(256 // grid[0], 384 // grid[1]))
    assert torch.equal(matrix.dense(range(256), range(384), torch.float32), expected)


@pytest.mark.parametrize("flag", ["bitsandbytes-nf4", "bitsandbytes", "fp8"])
def test_rows_of_zeros_stay_zero_and_odd_widths_work(flag):
    weight = torch.randn(7, 45, generator=torch.Generator().manual_seed(0))
    weight[2:5] = 0
    stored = StoredTensors("up_proj", {"weight": weight}, weight.shape, torch.device("cpu"))
    found = open_matrix(stored, parse_quantization({}, flag)).dense(range(7), range(45), torch.float32)
    assert not found[2:5].any()
    assert (found - weight).norm() < 0.12 * weight.norm()


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("awq", "qweight", lambda tensor: tensor.T, r"q_proj.qweight is torch.int32 of shape \(12, 192\)"),
        ("awq", "qzeros", lambda tensor: None, "q_proj.qzeros is missing"),
        ("gptq", "g_idx", lambda tensor: tensor + 1, "g_idx names groups that do not exist"),
        ("gptq", "scales", lambda tensor: tensor[1:], r"scales .* call for torch.float16 of shape \(3, 96\)"),
        ("fp8-block", "weight", lambda tensor: tensor.view(torch.float8_e5m2), "weight is torch.float8_e5m2"),
        ("fp8-block", "weight_scale_inv", lambda tensor: tensor[:1, :1], "weight_scale_inv is .* shape"),
        ("ct-4-zeros", "weight_zero_point", lambda tensor: None, "weight_zero_point is missing"),
        ("ct-4-zeros", "weight_shape", lambda tensor: tensor - 1, "weight_shape is not"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda tensor: tensor[1:], "nf4 does not fit"),
        ("nf4", "weight", lambda tensor: tensor[1:], "9215 bytes for shape"),
        ("int8", "weight_format", lambda tensor: tensor + 2, "weight_format"),
    ],
)
def test_a_tensor_that_does_not_fit_its_format_is_named(name, key, change, message):
    with pytest.raises(ModelError, match=message):
        next(matrices(written() / name, change=lambda tensors: {key: change(tensors[key])}))
