"""Each row's next token and its logprobs, on the device and without waiting for it. A `Picker` does the drawing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_shard.kernels.sampling import Draws, Picker, PlainPicker, slices
from lorafleet_shard.platform.device import Device
from lorafleet_shard.segments import Ints

Steer = Callable[[Tensor, Ints], None]  # changes a copy of these lines of the logits


@dataclass(frozen=True)
class Sampled:
    tokens: Tensor
    logprobs: Tensor  # the model's own; 0 where not asked for, and NaN for a row whose logits were not finite
    top_tokens: Tensor  # (rows, the most that any row asked for)
    top_logprobs: Tensor


def choose_picker(device: Device) -> Picker:
    """Imported late, because a CPU installation has no Triton."""
    if device.triton:
        from lorafleet_shard.kernels.triton.sampling_launches import FusedPicker

        return FusedPicker(device)
    return PlainPicker()


class Sampler:
    def __init__(self, device: Device, picker: Picker) -> None:
        self._device = device
        self._picker = picker

    def sample(self, logits: Tensor, rows: NDArray[np.void], positions: Ints, steer: Steer | None = None) -> Sampled:
        """`rows` holds a `rows.ROW` for each line of the logits. `steer` is needed if any of them is steered."""
        vocab = logits.shape[1]
        unsteered = rows.copy()
        unsteered["temperature"][rows["steered"]] = 0  # here they are only checked for NaN
        tokens, best = self._picker.pick(logits, Draws.of(unsteered, positions, vocab))
        if steer:
            # Penalties take about four times the memory for each of a row's tokens as for each logit.
            for lines in slices(rows["steered"], vocab + 4 * int(positions.max()), self._device.kind):
                index = self._device.upload(lines)
                own = logits.index_select(0, index).float()
                steer(own, lines)
                steered = self._picker.pick(own, Draws.of(rows[lines], positions[lines], vocab))
                tokens.index_copy_(0, index, steered.tokens)
                best.index_add_(0, index, steered.best * 0)  # NaN if its rules leave no token
        logprobs, *top = self.score(logits, tokens, rows["logprobs"], int(rows["top_logprobs"].max()))
        logprobs += best * 0  # NaN unless the best logit is finite
        return Sampled(tokens, logprobs, *top)

    def score(
        self, logits: Tensor, tokens: Tensor, chosen: NDArray[np.bool_], width: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For the chosen lines: the token's logprob, and the `width` likeliest tokens with theirs."""
        width = min(logits.shape[1], width)
        logprobs = logits.new_zeros(len(chosen), dtype=torch.float32)
        top_tokens = tokens.new_zeros(len(chosen), width)
        top_logprobs = logprobs.new_zeros(len(chosen), width)
        for lines in slices(chosen, logits.shape[1], self._device.kind):
            index = self._device.upload(lines)
            every = logits.index_select(0, index).log_softmax(1, dtype=torch.float32)
            logprobs.index_copy_(0, index, every.gather(1, tokens.index_select(0, index)[:, None])[:, 0])
            if width:
                top = every.topk(width)
                top_tokens.index_copy_(0, index, top.indices)
                top_logprobs.index_copy_(0, index, top.values)
        return logprobs, top_tokens, top_logprobs
