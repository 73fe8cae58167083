"""The 16-bit floats that the KV cache, the pool and the norms have under `--dtype`."""

import pytest
import torch

from lorafleet_shard.kernels.cpu import library
from lorafleet_shard.kernels.cpu.thread_pool import ThreadPool


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_value_is_widened_exactly_and_rounded_like_pytorch(name):
    dtype = getattr(torch, name)
    thread_pool = ThreadPool()
    # RMSNorm of a row of ones gives back its weight, which here has every 16-bit pattern.
    every = torch.arange(1 << 16, dtype=torch.int32).short().view(dtype)
    ones, widened = torch.ones(2, len(every))
    add_norm = library.load("pointwise.add_norm", name)
    thread_pool.launch(add_norm, 1, ones, None, widened, 1, len(every), None, every, 0)
    assert_same(widened, every.float())

    # Each value, the tie with its neighbour, and the float32 values on either side of that tie.
    ties = ((widened.double() + widened.double().roll(1)) / 2).float()
    sides = [ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    values = torch.cat([widened, ties, *sides, torch.tensor([65519, 65520, 1e5, 3.4e38] * 16)]).view(-1, 64)
    # They go into the KV cache as the values of a model with one head.
    tokens = len(values)
    qkv = torch.cat([torch.zeros(tokens, 128), values], 1)
    cache = torch.zeros(2, tokens + 16, 64, dtype=dtype)
    slot_mapping = torch.arange(tokens, dtype=torch.int32)
    thread_pool.launch(
        library.load("attention.rope_and_store", name), 1, qkv, torch.empty(tokens, 64), *cache, tokens,
        slot_mapping, slot_mapping, 1, 1, 64, False, None, False, 0, None, 0, 1, None,
    )  # fmt: skip
    assert_same(cache[1, :tokens], values.to(dtype))
