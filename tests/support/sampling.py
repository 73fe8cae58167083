"""Rows for a sampler, and the fused kernels' noise written again in NumPy."""

import numpy as np
import torch

from lorafleet_shard.runner.input_batch import ROW

LOW_HALF = np.uint64(0xFFFFFFFF)


def make_rows(settings):
    """A row of the input batch for each dict of sampling options."""
    rows = np.zeros(len(settings), ROW)
    for row, values in zip(rows, settings, strict=True):
        for name, value in ({"temperature": 1, "top_p": 1} | values).items():
            row[name] = value
    return rows


def triton_noise(seeds, vocab):
    """Philox 4x32-10 (Salmon et al.), with a counter for each four tokens, made uniform as Triton does."""
    keys = seeds.view(np.uint64)[:, None]
    low_key = keys & LOW_HALF
    high_key = keys >> 32
    a = np.arange(-(-vocab // 4), dtype=np.uint64)
    b = c = d = np.zeros_like(a)
    for _ in range(10):
        first = a * np.uint64(0xD2511F53)
        second = c * np.uint64(0xCD9E8D57)
        a = (second >> 32) ^ b ^ low_key
        b = second & LOW_HALF
        c = (first >> 32) ^ d ^ high_key
        d = first & LOW_HALF
        low_key = (low_key + np.uint64(0x9E3779B9)) & LOW_HALF
        high_key = (high_key + np.uint64(0xBB67AE85)) & LOW_HALF
    words = np.stack([a, b, c, d], 2).reshape(len(seeds), -1)[:, :vocab].astype(np.uint32).view(np.int32)
    return torch.from_numpy(np.where(words < 0, ~words, words).astype(np.float32) * np.float32(4.6566127342e-10))
