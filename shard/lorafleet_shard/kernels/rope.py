"""Rotary position embeddings (RoPE): the tables of cosines and sines, in float32 as Transformers computes them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def cos_sin_cache(rope: Mapping[str, Any], head_dim: int, positions: int) -> Tensor:
    """(positions, rotary_dim): each position's cosines, then its sines. A head's first `rotary_dim` elements rotate."""
    size = int(head_dim * (rope.get("partial_rotary_factor") or 1))
    slowness = rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    frequency = 1.0 / slowness
    gain = 1.0
    # "dynamic" departs from the default only past the model's context, which no request reaches.
    if rope["rope_type"] == "linear":
        frequency = frequency / rope["factor"]
    elif rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequency)
        kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        frequency = _blend(frequency, rope["factor"], kept)
    elif rope["rope_type"] == "yarn":
        frequency = _blend(frequency, rope["factor"], _yarn_kept(rope, size))
        gain = _yarn_gain(rope)
    elif rope["rope_type"] == "longrope":  # its long factors apply past the original length, which no request reaches
        frequency = 1.0 / (slowness * torch.tensor(rope["short_factor"], dtype=torch.float32))
        stretch = math.log(max(rope["factor"], 1), rope["original_max_position_embeddings"])
        gain = rope.get("attention_factor", math.sqrt(1 + stretch))
    angle = torch.arange(positions, dtype=torch.float32)[:, None] * frequency
    return torch.cat([angle.cos(), angle.sin()], 1) * gain


def _blend(frequency: Tensor, factor: float, kept: Tensor) -> Tensor:
    """Each frequency as it is where `kept` is 1 or more, and slowed by `factor` where it is 0 or less."""
    kept = kept.clamp(0, 1)
    return (1 - kept) * frequency / factor + kept * frequency


def _yarn_kept(rope: Mapping[str, Any], size: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        wavelengths = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return size / 2 * math.log(wavelengths, rope["rope_theta"])

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, size - 1)
    return 1 - (torch.arange(size // 2, dtype=torch.float32) - first) / (last - first or 0.001)


def _yarn_gain(rope: Mapping[str, Any]) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)
