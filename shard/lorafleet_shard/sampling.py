"""Picks each row's next token on the device, in float32, without waiting for the device.

A random pick is the largest of the logits plus Gumbel noise, and the noise depends on the seed,
the position and the token alone. So a seed gives the same answer in any batch and after a replay:
rounding changes a pick only if the best two nearly tie. A search in the cumulative distribution
would be moved by the rounding of every token before it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_shard.device import Device
from lorafleet_shard.kernels import Ints
from lorafleet_shard.models.sizes import SAMPLING_ELEMENTS

GREEDY_BELOW = 1e-5
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
Steer = Callable[[Tensor, Ints], None]  # changes a copy of these lines of the logits


@dataclass(frozen=True)
class Sampled:
    tokens: Tensor
    logprobs: Tensor  # the model's own; 0 where not asked for, and NaN for a row whose logits were not finite
    top_tokens: Tensor  # (rows, the most that any row asked for)
    top_logprobs: Tensor


class Sampler:
    def __init__(self, device: Device, noise: Callable[[Ints, int], Tensor]) -> None:
        self._device, self._noise = device, noise

    def sample(self, logits: Tensor, rows: NDArray[np.void], positions: Ints, steer: Steer | None = None) -> Sampled:
        """`rows` holds a `rows.ROW` for each line of the logits. `steer` is needed if any of them is steered."""
        best, tokens = logits.max(1)  # NaN wins, so one look at the best finds every broken row
        best, random = best.float(), rows["temperature"] >= GREEDY_BELOW
        if steer:
            for some, index in self._slices(rows["steered"], logits.shape[1], int(positions.max())):
                own = logits.index_select(0, index).float()
                steer(own, some)
                own_best, own_tokens = own.max(1)
                self._draw_into(own_tokens, own, own_best, random[some], rows[some], positions[some])
                tokens.index_copy_(0, index, own_tokens)
                best.index_add_(0, index, own_best * 0)  # NaN if its rules leave no token
            random &= ~rows["steered"]
        self._draw_into(tokens, logits, best, random, rows, positions)
        logprobs, *top = self.score(logits, tokens, rows["logprobs"], int(rows["top_logprobs"].max()))
        return Sampled(tokens, logprobs.masked_fill_(~best.isfinite(), torch.nan), *top)

    def score(
        self, logits: Tensor, tokens: Tensor, chosen: NDArray[np.bool_], width: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For the chosen lines: the token's logprob, and the `width` likeliest tokens with theirs."""
        lines, width = len(chosen), min(logits.shape[1], width)
        logprobs = logits.new_zeros(lines, dtype=torch.float32)
        top_tokens, top_logprobs = tokens.new_zeros(lines, width), logprobs.new_zeros(lines, width)
        for _, index in self._slices(chosen, logits.shape[1]):
            every = logits.index_select(0, index).log_softmax(1, dtype=torch.float32)
            logprobs.index_copy_(0, index, every.gather(1, tokens.index_select(0, index)[:, None])[:, 0])
            if width:
                top = every.topk(width)
                top_tokens.index_copy_(0, index, top.indices)
                top_logprobs.index_copy_(0, index, top.values)
        return logprobs, top_tokens, top_logprobs

    def _draw_into(
        self,
        tokens: Tensor,
        logits: Tensor,
        best: Tensor,
        chosen: NDArray[np.bool_],
        rows: NDArray[np.void],
        positions: Ints,
    ) -> None:
        for some, index in self._slices(chosen, logits.shape[1]):
            shifted = logits.index_select(0, index).float().sub_(best.index_select(0, index)[:, None])
            tokens.index_copy_(0, index, self._draw(shifted, rows[some], positions[some]))

    def _slices(self, chosen: NDArray[np.bool_], *widths: int) -> Iterator[tuple[Ints, Tensor]]:
        """The chosen rows, as many at a time as the scratch memory allows for."""
        rows, size = np.flatnonzero(chosen), max(1, SAMPLING_ELEMENTS[self._device.kind] // max(widths))
        for first in range(0, len(rows), size):
            yield rows[first : first + size], self._device.upload(rows[first : first + size])

    def _draw(self, logits: Tensor, rows: NDArray[np.void], positions: Ints) -> Tensor:
        """Each row's best logit is 0, and no filter's floor is above 0, so one token always survives."""
        vocab = logits.shape[1]
        settings = self._device.upload(np.stack([rows["temperature"], rows["top_p"], rows["min_p"], rows["typical_p"]]))
        temperature, top_p, min_p, typical_p = settings[:, :, None]
        logits /= temperature
        floor = min_p.log()
        top_k = np.where((rows["top_k"] > 0) & (rows["top_k"] < vocab), rows["top_k"], vocab)
        if (filtered := (top_k < vocab) | (rows["top_p"] < 1)).any():
            # A row with no top-k or top-p must not make the others sort the whole vocabulary.
            ranked = _descending(logits, int(top_k[filtered].max()))
            last = self._device.upload(np.minimum(top_k, ranked.shape[1]) - 1)[:, None]
            mass = ranked.exp().cumsum_(1)
            nucleus = torch.searchsorted(mass, mass.gather(1, last) * top_p)
            cut = ranked.gather(1, torch.where(top_p < 1, nucleus.minimum(last), last))
            floor = torch.where(self._device.upload(filtered)[:, None], cut.maximum(floor), floor)
            del ranked, mass
        logits.masked_fill_(logits < floor, -torch.inf)
        if rows["typical_p"].any():
            _keep_typical(logits, typical_p)
        keys = (rows["seed"] * GOLDEN_RATIO + positions.astype(np.uint64)).view(np.int64)
        exponential = self._noise(keys, vocab).clamp_(1e-12, 1 - 2**-24).log_().neg_()
        return logits.sub_(exponential.log_()).argmax(1)


def _keep_typical(logits: Tensor, mass: Tensor) -> None:
    """Keeps the tokens whose surprise is nearest to the entropy, up to this mass (Meister et al.); 0 keeps all."""
    distance = logits.log_softmax(1)
    distance.add_(torch.special.entr(distance.exp()).sum(1, keepdim=True)).abs_()
    ranked, order = distance.sort()
    last = torch.searchsorted(logits.softmax(1).gather(1, order).cumsum_(1), mass).clamp_(max=logits.shape[1] - 1)
    logits.masked_fill_((distance > ranked.gather(1, last)) & (mass > 0), -torch.inf)


def _descending(logits: Tensor, count: int) -> Tensor:
    """The largest `count` of each row. NumPy's vectorised sort is much faster on a CPU than PyTorch's."""
    if logits.is_cpu:
        return torch.from_numpy(np.sort(logits.numpy())[:, ::-1][:, :count].copy())
    return logits.topk(count).values if count <= 1024 else logits.sort(descending=True).values[:, :count]
