"""Fused sampling against the plain PyTorch way with the same noise, and what it costs."""

import numpy as np
import pytest
import torch

from lorafleet_shard.kernels.sampling import SamplingMetadata, TorchSamplingKernel
from lorafleet_shard.sampling.sampler import Sampler, choose_sampling_kernel
from tests.support.sampling import make_rows, triton_noise
from tests.support.stack import TRITON, make_device
from tests.support.traffic import Operators, count_reads

FILTERS = [
    {"top_k": 40},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 3, "top_k": 30, "top_p": 0.8},
    {"min_p": 0.05},
    {"typical_p": 0.6},
    {"temperature": 1.5, "top_k": 500, "top_p": 0.95, "min_p": 0.01, "typical_p": 0.9},
]


def make_metadata(settings, vocab):
    rows = make_rows([{"seed": 2**64 - 1 - i} | values for i, values in enumerate(settings)])
    return SamplingMetadata.of(rows, np.arange(len(rows)), vocab)


def make_logits(rows, vocab):
    return 2 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0))


def sample_fused(backend, logits, metadata):
    device = make_device(backend, None)
    return [tensor.cpu() for tensor in choose_sampling_kernel(device).sample(logits.to(device.torch_device), metadata)]


@pytest.mark.parametrize("backend", TRITON)
def test_the_fused_kernels_sample_the_tokens_that_plain_pytorch_does(backend, monkeypatch):
    monkeypatch.setattr("lorafleet_shard.kernels.triton.sampling_launches.TILES_AT_ONCE", 2)
    settings = [*FILTERS, {}, {"temperature": 50}, {"temperature": 0}, {"temperature": 0}, {"top_k": 9, "top_p": 0.9}]
    logits = (make_logits(len(settings), 2 * 1024 + 301) - 4).bfloat16()
    logits[-3, -1] = 40
    logits[-2, [1500, 1501, 2300]] = 40  # the first of equals wins
    logits[-1, :-5] = -torch.inf  # a grammar can leave whole tiles empty, and fewer than k tokens
    metadata = make_metadata(settings, logits.shape[1])
    expected = TorchSamplingKernel(triton_noise).sample(logits, metadata)
    torch.testing.assert_close(sample_fused(backend, logits, metadata), list(expected), rtol=0, atol=0)


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_filter_ends_at_the_same_token_as_in_plain_pytorch(backend, dtype):
    """A sampled token rarely falls on a filter's edge, so this finds seeds that favour the tokens on either side."""
    vocab = 48
    # Ties, and neighbours that only a search's last round tells apart, on both sides of zero. Closer float32
    # neighbours would merge when the plain way subtracts the best logit.
    nudge = 1 + max(torch.finfo(dtype).eps, 2**-20) * (torch.arange(vocab) % 2)
    logits = (make_logits(1, vocab).round() / 4 * nudge).to(dtype).sort(descending=True).values
    many = logits.expand(2000, -1)
    plain = TorchSamplingKernel(triton_noise)
    filters = [{"top_k": 30}, {"top_p": 0.7}, {"top_k": 20, "top_p": 0.75}, {"min_p": 0.3}, {"typical_p": 0.5}]
    if dtype != torch.bfloat16:  # the type decides only how many rounds these two take
        filters = filters[:2]
    unfiltered = plain.sample(many, make_metadata([{}] * len(many), vocab)).tokens
    cases = []
    for one in filters:
        metadata = make_metadata([one] * len(many), vocab)
        survivors = unfiltered[plain.sample(many, metadata).tokens == unfiltered]
        first = int(survivors.min())
        last = int(survivors.max())
        for token in {max(0, first - 1), first, last, last + 1} - {0}:
            cases.append(metadata.take([int((unfiltered == token).nonzero()[0])]))
    metadata = SamplingMetadata._make(map(np.concatenate, zip(*cases, strict=True)))
    tokens, _ = sample_fused(backend, many[: len(cases)], metadata)
    assert tokens.tolist() == plain.sample(many[: len(cases)], metadata).tokens.tolist()


@pytest.mark.parametrize("backend", TRITON)
def test_a_row_with_nan_or_with_no_token_shows_in_its_best_logit(backend):
    logits = make_logits(4, 1100).bfloat16()
    logits[:2, 1099] = torch.nan
    logits[2:] = -torch.inf
    tokens, best = sample_fused(backend, logits, make_metadata([{}, {"top_p": 0.5}] * 2, 1100))
    assert not best.isfinite().any()
    assert ((tokens >= 0) & (tokens < 1100)).all()


@pytest.mark.interpreter
def test_a_logit_is_read_once_unless_its_own_row_has_a_filter(monkeypatch):
    settings = [{"temperature": 0, "top_p": 0.9}, {}, {"min_p": 0.1}, {"top_p": 0.9}]
    logits = make_logits(len(settings), 1100).bfloat16()
    logits[:, 0] = 20
    reads = count_reads(monkeypatch, logits)
    sample_fused("interpreter", logits, make_metadata(settings, 1100))
    assert [row.unique().tolist() for row in reads[:3]] == [[1], [1], [2]]
    # Four rounds for the tile with the nucleus. The other drops out of the search after two.
    assert reads[3, [0, -1]].tolist() == [2 + 4, 2 + 2]


@pytest.mark.interpreter
@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize(("first_row", "operators"), [({}, 9), ({"top_p": 0.9}, 20)])
def test_sampling_takes_few_operators_and_many_programs_and_copies_no_logits(monkeypatch, rows, first_row, operators):
    device = make_device("interpreter", None)
    device.torch_device = torch.device("meta")  # its tensors have no values, so any wait for one raises
    logits = device.zeros(rows, 128_256, dtype=torch.bfloat16)
    sampler = Sampler(device, choose_sampling_kernel(device))
    with Operators(monkeypatch) as seen:
        sampler.sample(logits, make_rows([first_row] + [{}] * (rows - 1)), np.arange(rows))
    assert seen.counts.total() <= operators
    assert seen.bytes_written < logits.nbytes / 50
    over_tiles = [grid for name, grid in seen.grids if name != "draw_rows"]
    assert over_tiles == [(126, rows)] + [(126, 1)] * (5 if first_row else 0)
