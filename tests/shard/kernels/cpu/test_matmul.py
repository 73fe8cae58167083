"""The CPU's matmul on weights packed in panels: its precision, its memory, and the bounds of its buffers."""

import ctypes
import mmap

import pytest
import torch

from lorafleet_shard.config.lora_layout import CPU_VECTOR
from lorafleet_shard.config.quantization import QuantScheme
from lorafleet_shard.kernels.cpu.matmul import linear_method
from lorafleet_shard.kernels.cpu.target import TARGETS
from lorafleet_shard.kernels.cpu.thread_pool import ThreadPool
from lorafleet_shard.quantization.formats import StoredTensors, quantize


@pytest.mark.parametrize("saved", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("size", [1e-7, 1e-4, 0.02, 1e5])
def test_a_packed_matmul_is_as_exact_as_float32_however_the_weights_were_saved(saved, size):
    generator = torch.Generator().manual_seed(0)
    weight, bias, x = (torch.randn(shape, generator=generator) for shape in ((70, 45), (70,), (9, 45)))
    weight = (weight * size).to(saved).float().nan_to_num(posinf=0, neginf=0)
    bias = bias * size
    exact = x.double() @ weight.double().T + bias
    assert (linear_method(weight, bias)(x) - exact).norm() <= 1e-6 * exact.norm()


@pytest.mark.parametrize("outlier", ["row", "column", "huge"])
def test_weights_far_from_the_rest_in_size_keep_their_digits(outlier):
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(shape, generator=generator).bfloat16().float() for shape in ((2100, 45), (9, 45)))
    if outlier == "row":
        weight[-1] *= 2**-20
    elif outlier == "column":
        weight[:, 0] *= 2**-20
        x[:, 0] *= 2**20
    else:
        weight[-1, 0] = 2.0**70
    exact = x.double() @ weight.double().T
    assert ((linear_method(weight, None)(x) - exact).norm(dim=0) <= 1e-6 * exact.norm(dim=0)).all()


@pytest.mark.parametrize("saved", [torch.bfloat16, torch.float16])
def test_weights_that_were_saved_in_16_bits_take_16_bits(saved):
    weight = (0.02 * torch.randn(64, 64, generator=torch.Generator().manual_seed(0))).to(saved).float()
    assert linear_method(weight, None).panels.weights.nbytes == 2 * weight.numel()


def test_one_weight_that_16_bits_cannot_hold_keeps_the_whole_matrix_exact():
    weight = torch.ones(2100, 8)
    weight[-1, -1] = 1 + 2**-23
    assert torch.equal(linear_method(weight, None)(torch.eye(8)), weight.T)


def before_a_forbidden_page(tokens, width):
    """Reading or writing past its end kills the process."""
    size = 4 * tokens * width
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + pages), mmap.PAGESIZE, 0) == 0
    return memory[pages - size : pages].view(torch.float32).view(tokens, width)


def make_weight(kind, outputs, inputs):
    """The weight as a linear method takes it, and the same numbers in float32."""
    weight = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))
    if kind in ("float32", "float16", "bfloat16"):
        weight[0, 0] *= 2**-60  # too small for any float16
        weight = weight.to(getattr(torch, kind)).float()
        return weight, weight
    scheme = QuantScheme("dense", kind, 0 if kind == "fp8" else 64)
    matrix = quantize(StoredTensors("", {"weight": weight}, weight.shape, torch.device("cpu")), scheme)
    rows = range(outputs)
    columns = range(3, inputs)
    return matrix.quantized(rows, columns), matrix.dense(rows, columns, torch.float32)


@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16", "int8", "fp8", "int4", "nf4"])
@pytest.mark.usefixtures("three_threads")
def test_every_height_of_tile_is_right_and_stays_inside_its_buffers(kind):
    weight, plain = make_weight(kind, outputs=101, inputs=1088)
    bias = torch.linspace(-1, 1, len(plain))
    matmul = linear_method(weight, bias)
    for tokens in [*range(1, 18), 97]:
        x = before_a_forbidden_page(tokens, plain.shape[1]).normal_(generator=torch.Generator().manual_seed(tokens))
        exact = x.double() @ plain.double().T + bias
        errors = (matmul.launch(ThreadPool(), x, before_a_forbidden_page) - exact).norm(dim=1)
        assert (errors <= 1e-6 * exact.norm(dim=1)).all(), tokens


def test_an_input_of_the_wrong_width_is_refused_before_a_kernel_reads_it():
    with pytest.raises(ValueError, match="takes 16 inputs, not 15"):
        linear_method(torch.ones(4, 16), None)(torch.ones(2, 15))


def test_a_shard_with_no_share_of_a_layer_gets_no_outputs():
    assert linear_method(torch.ones(0, 16), torch.ones(0))(torch.ones(2, 16)).shape == (2, 0)


def test_a_vector_never_reaches_past_a_tile_of_the_pool():
    assert all(CPU_VECTOR % one.panel == 0 for one in TARGETS)
