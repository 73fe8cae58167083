import pytest
import torch

from lorafleet_shard.kernels.cpu.products import multiplier


@pytest.mark.parametrize("saved", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("size", [1e-7, 1e-4, 0.02, 1e5])
def test_a_packed_product_is_as_exact_as_float32_however_the_weights_were_saved(saved, size):
    generator = torch.Generator().manual_seed(0)
    weight, bias, x = (torch.randn(shape, generator=generator) for shape in ((70, 45), (70,), (9, 45)))
    weight, bias = (weight * size).to(saved).float().nan_to_num(posinf=0, neginf=0), bias * size
    exact = x.double() @ weight.double().T + bias
    assert (multiplier(weight, bias)(x) - exact).norm() <= 1e-6 * exact.norm()


@pytest.mark.parametrize("line", ["row", "column", "huge"])
def test_weights_far_from_the_rest_in_size_keep_their_digits(line):
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(shape, generator=generator).bfloat16().float() for shape in ((2100, 45), (9, 45)))
    if line == "row":
        weight[-1] *= 2**-20
    elif line == "column":
        weight[:, 0] *= 2**-20
        x[:, 0] *= 2**20
    else:
        weight[-1, 0] = 2.0**70
    exact = x.double() @ weight.double().T
    assert ((multiplier(weight, None)(x) - exact).norm(dim=0) <= 1e-6 * exact.norm(dim=0)).all()
