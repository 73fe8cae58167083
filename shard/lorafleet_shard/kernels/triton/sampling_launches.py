"""Launches the kernels of fused sampling. A row with no filter costs one read of its logits."""

import math

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_shard.kernels.sampling import SampledTokens, SamplingMetadata
from lorafleet_shard.kernels.triton import sampling
from lorafleet_shard.platform.device import Device

TILE = 1024  # one row of 128,256 logits then gives 126 programs, about one for each multiprocessor of an H100
TILES_AT_ONCE = 256
# A cut is one token's own key, so `tally` and `draw_tiles` must compute keys and cuts alike, to the last bit. Left
# alone, a compiler fuses a multiplication and an addition in one kernel and not in the other, and that token is lost.
SAME_ROUNDING = {"enable_fp_fusion": False}


class TritonSamplingKernel:
    """The `SamplingKernel` for a GPU. It finds each filter's cut-off by a radix search, with no sort."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # Left alone, NVIDIA's compiler gives `tally` 140 registers, and a multiprocessor holds 3 programs, not 6.
        self._tally_options = SAME_ROUNDING | ({} if torch.version.hip else {"maxnreg": 80})

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> SampledTokens:
        logits = logits.contiguous()
        rows, vocab = logits.shape
        tiles = triton.cdiv(vocab, TILE)
        peaks = logits.new_empty(rows, tiles, dtype=torch.float32)
        results = peaks, torch.empty_like(peaks), torch.empty_like(peaks, dtype=torch.int32)
        sampled = SampledTokens(tokens=logits.new_empty(rows, dtype=torch.int64), best=peaks.new_empty(rows))
        seeds = self._device.upload(metadata.seeds)

        # A filter needs the row's best logit, so the first pass takes such a row as greedy.
        filtered = metadata.has_top_k | metadata.has_top_p | metadata.has_min_p | metadata.has_typical_p
        temperatures = self._device.upload(np.where(filtered, np.float32(0), metadata.temperature))
        sampling.draw_tiles[tiles, rows](
            logits, None, temperatures, seeds, None, None, None, *results, vocab, TILE, **SAME_ROUNDING
        )
        sampling.draw_rows[(rows,)](None, temperatures, *results, *sampled, tiles, TILES_AT_ONCE)
        if not filtered.any():
            return sampled

        temperatures = self._device.upload(metadata.temperature)
        with np.errstate(divide="ignore"):
            log_min_p = np.log(metadata.min_p)
        filters = self._device.upload(
            np.array([metadata.top_k, metadata.top_p, log_min_p, metadata.typical_p], np.float32).T
        )
        tallies = self._device.zeros(rows, sampling.ROUNDS.value, sampling.DIGITS.value, dtype=torch.int64)
        for asked, rounds in _searches(metadata, logits.dtype):
            lines = self._device.upload(np.flatnonzero(asked))
            search = logits, lines, temperatures, filters, sampled.best, peaks, tallies
            for number in rounds:
                sampling.tally[tiles, len(lines)](*search, number, vocab, TILE, **self._tally_options)
        lines = self._device.upload(np.flatnonzero(filtered))
        sampling.draw_tiles[tiles, len(lines)](
            logits, lines, temperatures, seeds, filters, sampled.best, tallies, *results, vocab, TILE, **SAME_ROUNDING
        )
        sampling.draw_rows[(len(lines),)](lines, temperatures, *results, *sampled, tiles, TILES_AT_ONCE)
        return sampled


def _searches(metadata: SamplingMetadata, dtype: torch.dtype) -> list[tuple[NDArray[np.bool_], range]]:
    """For each filter that needs a search and is asked for: the rows that ask, and its rounds."""
    # As a float32, a logit has a sign, 8 bits of exponent and its own type's fraction. The other bits are zero.
    key_bits = 1 + 8 - math.log2(torch.finfo(dtype).eps)
    digits = math.ceil(key_bits / sampling.DIGIT_BITS.value)
    searches = [
        (metadata.has_top_k, range(sampling.TOP_K_ROUND.value, sampling.TOP_K_ROUND.value + digits)),
        (metadata.has_top_p, range(sampling.TOP_P_ROUND.value, sampling.TOP_P_ROUND.value + digits)),
        (metadata.has_typical_p, range(sampling.MEAN_ROUND.value, sampling.ROUNDS.value)),
    ]
    return [(asked, rounds) for asked, rounds in searches if asked.any()]
