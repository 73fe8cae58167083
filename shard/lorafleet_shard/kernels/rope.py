"""Rotary position embeddings (RoPE): the tables of cosines and sines, in float32 as Transformers computes them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def cos_sin_cache(rope: Mapping[str, Any], head_dim: int, positions: int, long: bool = False) -> Tensor:
    """(positions, rotary_dim): each position's cosines, then its sines. A head's first `rotary_dim` elements rotate.

    `rope` is a config's `rope_parameters`. Its `rope_type` names the scaling that extends the model's context.
    `long` chooses LongRoPE's long factors.
    """
    partial_dim = int(head_dim * (rope.get("partial_rotary_factor") or 1))
    rotary_dim = head_dim if rope["rope_type"] == "proportional" else partial_dim
    # For each pair of elements, the positions that it takes to rotate by one radian, and the inverse of that.
    positions_per_radian = rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim)
    inv_freq = 1.0 / positions_per_radian
    attention_factor = 1.0
    # "dynamic" departs from the default only past the model's context, which no request reaches.
    if rope["rope_type"] == "linear":
        inv_freq = inv_freq / rope["factor"]
    elif rope["rope_type"] == "proportional":  # pairs and frequencies are the whole head's, but the slow ones stop
        inv_freq[partial_dim // 2 :] = 0
        inv_freq = inv_freq / rope.get("factor", 1)
    elif rope["rope_type"] == "llama3":
        wavelength = 2 * math.pi / inv_freq
        rotations = rope["original_max_position_embeddings"] / wavelength
        extrapolation = (rotations - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        inv_freq = _interpolate(inv_freq, rope["factor"], extrapolation)
    elif rope["rope_type"] == "yarn":
        inv_freq = _interpolate(inv_freq, rope["factor"], _yarn_extrapolation(rope, rotary_dim))
        attention_factor = _yarn_attention_factor(rope)
    elif rope["rope_type"] == "longrope":
        factors = torch.tensor(rope["long_factor" if long else "short_factor"], dtype=torch.float32)
        inv_freq = 1.0 / (positions_per_radian * factors)
        log_factor = math.log(max(rope["factor"], 1), rope["original_max_position_embeddings"])
        attention_factor = rope.get("attention_factor", math.sqrt(1 + log_factor))
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * inv_freq
    return torch.cat([angles.cos(), angles.sin()], 1) * attention_factor


def query_scales(rope: Mapping[str, Any], beta: float, positions: int) -> Tensor:
    """(positions,): Llama 4's factor on each position's queries, which steps up with each original context length."""
    contexts = torch.arange(positions) // rope["original_max_position_embeddings"]
    return 1 + beta * torch.log(1 + contexts)


def _interpolate(inv_freq: Tensor, factor: float, extrapolation: Tensor) -> Tensor:
    """Position interpolation by parts, as in YaRN and Llama 3.

    A frequency stays as it is where `extrapolation` is 1 or more, is divided by `factor` where that is 0 or less, and
    is a blend of the two in between.
    """
    extrapolation = extrapolation.clamp(0, 1)
    return (1 - extrapolation) * inv_freq / factor + extrapolation * inv_freq


def _yarn_extrapolation(rope: Mapping[str, Any], rotary_dim: int) -> Tensor:
    """(rotary_dim / 2,): YaRN's ramp over the pairs, which `_interpolate` clamps.

    It falls from 1 at the pair that rotates `beta_fast` times in the original context, to 0 at the pair that rotates
    `beta_slow` times.
    """

    def pair_with(rotations: float) -> float:
        positions_per_radian = rope["original_max_position_embeddings"] / (2 * math.pi * rotations)
        return rotary_dim / 2 * math.log(positions_per_radian, rope["rope_theta"])

    first = pair_with(rotations=rope.get("beta_fast") or 32)
    last = pair_with(rotations=rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, rotary_dim - 1)
    ramp_length = (last - first) or 0.001  # as in Transformers, to avoid a division by zero
    return 1 - (torch.arange(rotary_dim // 2, dtype=torch.float32) - first) / ramp_length


def _yarn_attention_factor(rope: Mapping[str, Any]) -> float:
    """The factor on the cosines and sines by which YaRN sharpens attention in a longer context."""

    def magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(rope["factor"], 1))

    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"])
    return magnitude(1)
