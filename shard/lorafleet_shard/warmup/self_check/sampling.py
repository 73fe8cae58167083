"""Checks the sampling kernels: given the same noise, they must pick the tokens that plain PyTorch picks."""

import math

import numpy as np
import torch
from torch import Tensor

from lorafleet_shard.kernels.sampling import SamplingMetadata, TorchSamplingKernel
from lorafleet_shard.kernels.triton.sampling_launches import TILE, TritonSamplingKernel
from lorafleet_shard.platform.device import Device
from lorafleet_shard.segments import Ints
from lorafleet_shard.warmup.self_check.noise import write_noise
from lorafleet_shard.warmup.self_check.tolerance import failure

VOCAB = 2 * TILE - 100  # more than a tile, and the last is not full
UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 0}
ROWS: dict[str, dict[str, float]] = {
    "no temperature": {"temperature": 0},
    "a low temperature": {"temperature": 0.4},
    "a temperature of 1": {},
    "a high temperature": {"temperature": 2},
    "top_k": {"top_k": 20},
    "top_p": {"top_p": 0.15},
    "min_p": {"min_p": 0.4},
    "typical_p": {"typical_p": 0.1},
}
NOISE_BINS = 8
NOISE_TOLERANCE = 0.15  # of a bin's share; chance moves it by about 0.02


def make_inputs(dtype: torch.dtype) -> tuple[Tensor, SamplingMetadata]:
    """The same for every model. No pick is close to a tie, and each filter changes its row's."""
    logits = torch.randn(len(ROWS), VOCAB, generator=torch.Generator().manual_seed(2)).to(dtype)
    rows = [UNFILTERED | changes for changes in ROWS.values()]
    columns = {name: np.array([row[name] for row in rows], np.float32) for name in UNFILTERED}
    metadata = SamplingMetadata(
        seeds=np.arange(len(rows)),
        temperature=columns["temperature"],
        top_k=columns["top_k"].astype(np.int64),
        top_p=columns["top_p"],
        min_p=columns["min_p"],
        typical_p=columns["typical_p"],
    )
    return logits, metadata


def check_sampling(device: Device) -> None:
    logits, metadata = make_inputs(device.dtype)
    noise = _noise(metadata.seeds, device)
    shares = noise.histc(NOISE_BINS, 0, 1) * NOISE_BINS / noise.numel()
    if not ((shares - 1).abs() < NOISE_TOLERANCE).all() or len(noise.unique()) < 0.99 * noise.numel():
        raise failure("in sampling, the noise is not uniform, or repeats", device)

    found = TritonSamplingKernel(device).sample(logits.to(device.torch_device), metadata).tokens.tolist()
    expected = (
        TorchSamplingKernel(lambda seeds, vocab: noise[seeds.tolist(), :vocab]).sample(logits, metadata).tokens.tolist()
    )
    for name, token, plain in zip(ROWS, found, expected, strict=True):
        if token != plain:
            raise failure(f"in sampling with {name}, the kernels pick token {token} and plain PyTorch {plain}", device)


def _noise(seeds: Ints, device: Device) -> Tensor:
    """(seeds, whole tiles of the vocabulary), on the CPU."""
    tiles = math.ceil(VOCAB / TILE)
    noise = device.zeros(len(seeds), tiles * TILE, dtype=torch.float32)
    write_noise[tiles, len(seeds)](device.upload(seeds), noise, TILE)
    return noise.cpu()
