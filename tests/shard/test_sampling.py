from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from lorafleet_shard.kernels.cpu.backend import CpuBackend
from lorafleet_shard.models import describe
from lorafleet_shard.rows import ROW
from lorafleet_shard.sampling import Sampler
from tests.support.stack import BACKENDS, make_device


@pytest.fixture
def sample(tiny, backend):
    device = make_device(backend, describe(tiny.folder))
    kind = CpuBackend
    if device.triton:
        from lorafleet_shard.kernels.triton.backend import TritonBackend as kind
    owner = SimpleNamespace(_memory=SimpleNamespace(device=device))
    sampler = Sampler(device, lambda keys, vocab: kind.noise(owner, keys, vocab))

    def run(logits, settings, positions=None):
        rows = np.zeros(len(settings), ROW)
        for row, values in zip(rows, settings, strict=True):
            for name, value in ({"temperature": 1, "top_p": 1, "logprobs": True} | values).items():
                row[name] = value
        positions = np.zeros(len(rows), np.int64) if positions is None else np.array(positions)
        sampled = sampler.sample(logits.expand(len(rows), -1).to(device.where), rows, positions)
        return SimpleNamespace(**{name: value.cpu() for name, value in vars(sampled).items()})

    return run


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 2.0},
        {"top_k": 3},
        {"top_p": 0.8},
        {"min_p": 0.2},
        {"typical_p": 0.4},
        {"top_k": 5, "typical_p": 0.6},
        {"temperature": 1.5, "top_k": 6, "top_p": 0.7},
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(sample, backend, settings):
    logits = torch.tensor([[1.0, -0.5, 2.0, 0.2, 1.4, -2.0, 0.7, -1.0]])
    warpers = {
        "temperature": hf.TemperatureLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
        "typical_p": hf.TypicalLogitsWarper,
    }
    expected = hf.LogitsProcessorList(warpers[name](value) for name, value in settings.items())(None, logits).softmax(
        1
    )[0]
    draws = 100 if backend == "interpreter" else 8000
    sampled = sample(logits, [settings | {"seed": i % 7} for i in range(draws)], range(draws))
    shares = torch.bincount(sampled.tokens, minlength=8) / draws
    assert ((shares - expected).abs() <= 4.5 * (expected * (1 - expected) / draws).sqrt()).all(), (shares, expected)
    torch.testing.assert_close(sampled.logprobs, logits.log_softmax(1)[0, sampled.tokens])  # before any filter


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_draw_depends_on_its_own_seed_and_position_alone(sample):
    logits = torch.randn(1, 3000, generator=torch.Generator().manual_seed(0))
    own = [{"seed": seed} | extra for seed in (0, 5, 2**64 - 1) for extra in ({}, {"top_k": 900}, {"top_p": 0.9})]
    own.append({"typical_p": 0.5})
    alone = [int(sample(logits, [settings], [7]).tokens) for settings in own]
    crowd = sample(logits, [{"top_k": 2}, {"temperature": 0}, *own], [1, 2] + [7] * len(own)).tokens
    assert crowd[2:].tolist() == alone
    assert len(set(alone[:9:3])) == 3
    assert len(set(sample(logits, [own[0]] * 4, range(4)).tokens.tolist())) == 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_f26_extreme_values_on_float16_logits_leave_one_token_and_harm_no_other_row(sample):
    extreme = [{"temperature": t} for t in (0, 1e-4, 1e-40)] + [
        {"top_p": 1e-9},
        {"top_p": 1e-60},
        {"min_p": 1},
        {"top_k": 1},
    ]
    normal = [{"seed": 3}, {"seed": 3, "top_k": 471476112}]
    logits = torch.randn(len(extreme) + 4, 500, generator=torch.Generator().manual_seed(0))
    logits[: len(extreme)] *= 15000
    logits[-3], logits[-2, 17], logits[-1, 3] = logits[-4], torch.nan, torch.inf
    logits = logits.half()
    sampled = sample(logits, [*extreme, *normal, {"top_p": 0.5, "top_logprobs": 5}, {"logprobs": False}])

    assert sampled.tokens[: len(extreme)].tolist() == logits[: len(extreme)].argmax(1).tolist()
    assert sampled.tokens[-4] == sampled.tokens[-3] == sample(logits[-4:-3], normal[:1]).tokens[0]
    assert sampled.logprobs.dtype == torch.float32
    assert sampled.logprobs.isnan().tolist() == [False] * (len(logits) - 2) + [True, True]
    assert ((sampled.tokens >= 0) & (sampled.tokens < 500)).all()
