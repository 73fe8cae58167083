"""Draws a token from each row of logits: the interface of a sampling kernel, and the one in PyTorch that a CPU uses.

Sampling uses the Gumbel-max trick: the token is the largest of the logits plus Gumbel noise. The noise depends on the
seed, the position and the token alone. So a seed gives the same answer in any batch and after a replay, since rounding
changes a token only if the best two nearly tie. A search in the cumulative distribution would be moved by the rounding
of every token before it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_shard.config.sizes import SAMPLING_ELEMENTS
from lorafleet_shard.segments import Ints

GREEDY_BELOW = 1e-5
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
Floats = NDArray[np.float32]
Noise = Callable[[Ints, int], Tensor]  # (seeds, vocab) numbers in [0, 1) that depend on the seed and the column alone


class SamplingMetadata(NamedTuple):
    """The sampling options, with one element for each row of logits. Filters apply in this order, unless greedy."""

    seeds: Ints  # the request's seed and the position, mixed
    temperature: Floats  # 0 is greedy
    top_k: Ints  # 0 is off
    top_p: Floats  # 1 is off
    min_p: Floats  # 0 is off
    typical_p: Floats  # 0 is off

    @classmethod
    def of(cls, rows: NDArray[np.void], positions: Ints, vocab: int) -> "SamplingMetadata":
        """`rows` holds a `input_batch.ROW` for each row of logits."""
        random = rows["temperature"] >= GREEDY_BELOW
        return cls(
            seeds=(rows["seed"] * GOLDEN_RATIO + positions.astype(np.uint64)).view(np.int64),
            temperature=np.where(random, rows["temperature"], 0),
            top_k=np.where(random & (rows["top_k"] < vocab), rows["top_k"], 0),
            top_p=np.where(random, rows["top_p"], 1),
            min_p=np.where(random, rows["min_p"], 0),
            typical_p=np.where(random, rows["typical_p"], 0),
        )

    def take(self, lines: Ints) -> "SamplingMetadata":
        return SamplingMetadata._make(column[lines] for column in self)

    @property
    def has_top_k(self) -> NDArray[np.bool_]:
        return self.top_k > 0

    @property
    def has_top_p(self) -> NDArray[np.bool_]:
        return self.top_p < 1

    @property
    def has_min_p(self) -> NDArray[np.bool_]:
        return self.min_p > 0

    @property
    def has_typical_p(self) -> NDArray[np.bool_]:
        return self.typical_p > 0


class SampledTokens(NamedTuple):
    """What a `SamplingKernel` returns, with one element for each row of logits."""

    tokens: Tensor  # always within the vocabulary
    best: Tensor  # each line's best logit in float32, which is not finite if the line has NaN or no token at all


class SamplingKernel(Protocol):
    """Draws one token from each row of logits, which are (rows, vocabulary)."""

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> SampledTokens:
        """Leaves the logits as they are, and does not wait for the device."""


def row_chunks(chosen: NDArray[np.bool_], width: int, device: str) -> Iterator[Ints]:
    """The chosen lines, as many at a time as the scratch memory allows for."""
    lines = np.flatnonzero(chosen)
    size = max(1, SAMPLING_ELEMENTS[device] // width)
    for first in range(0, len(lines), size):
        yield lines[first : first + size]


def cpu_noise(seeds: Ints, vocab: int) -> Tensor:
    """Users keep seeds, so these numbers must stay the same from one release to the next."""
    lines = [np.random.default_rng(seed).random(vocab, np.float32) for seed in seeds.view(np.uint64).tolist()]
    return torch.from_numpy(np.stack(lines))


class TorchSamplingKernel:
    """The `SamplingKernel` for logits on the CPU. The self-check also judges the Triton one by it."""

    def __init__(self, noise: Noise = cpu_noise) -> None:
        self._noise = noise

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> SampledTokens:
        # NaN wins, so one look at the best finds every broken line. NumPy's search is vectorised, and PyTorch's is not.
        tokens = torch.from_numpy(logits.numpy().argmax(1)) if logits.dtype == torch.float32 else logits.argmax(1)
        best = logits.gather(1, tokens[:, None])[:, 0].float()
        for lines in row_chunks(metadata.temperature > 0, logits.shape[1], "cpu"):
            index = torch.from_numpy(lines)
            shifted = logits.index_select(0, index).float().sub_(best.index_select(0, index)[:, None])
            tokens.index_copy_(0, index, self._draw(shifted, metadata.take(lines)))
        return SampledTokens(tokens, best)

    def _draw(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """Each line's best logit is 0, and no filter's floor is above 0, so one token always survives."""
        logits /= _column(metadata.temperature)
        filters = (
            (metadata.has_top_k | metadata.has_top_p, _outside_top),
            (metadata.has_min_p, _below_min_p),
            (metadata.has_typical_p, _untypical),
        )
        for asked, dropped in filters:
            if asked.all():
                logits.masked_fill_(dropped(logits, metadata), -torch.inf)
            elif asked.any():
                lines = np.flatnonzero(asked)
                own = logits[lines]
                logits[lines] = own.masked_fill_(dropped(own, metadata.take(lines)), -torch.inf)
        exponential = self._noise(metadata.seeds, logits.shape[1]).clamp_(1e-12, 1 - 2**-24).log_().neg_()
        return logits.sub_(exponential.log_()).argmax(1)


def _outside_top(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """Top-k, and then top-p. NumPy's vectorised sort is much faster on a CPU than PyTorch's."""
    top_k = np.where(metadata.has_top_k, metadata.top_k, logits.shape[1])
    ranked = torch.from_numpy(np.sort(logits.numpy())[:, ::-1][:, : top_k.max()].copy())
    last = _column(top_k - 1)
    top_p = _column(metadata.top_p)
    mass = ranked.exp().cumsum_(1)
    nucleus = torch.searchsorted(mass, mass.gather(1, last) * top_p)
    return logits < ranked.gather(1, torch.where(top_p < 1, nucleus.minimum(last), last))


def _below_min_p(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    return logits < _column(metadata.min_p).log()


def _untypical(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """All but the tokens whose surprise is nearest to the entropy, up to the mass `typical_p` (Meister et al.)."""
    distance = logits.log_softmax(1)
    distance.add_(torch.special.entr(distance.exp()).sum(1, keepdim=True)).abs_()
    ranked, order = distance.sort()
    mass = logits.softmax(1).gather(1, order).cumsum_(1)
    last = torch.searchsorted(mass, _column(metadata.typical_p)).clamp_(max=logits.shape[1] - 1)
    return distance > ranked.gather(1, last)


def _column(values: Floats | Ints) -> Tensor:
    return torch.from_numpy(values)[:, None]
