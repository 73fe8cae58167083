"""Each row's next token and its logprobs, on the device and without waiting for it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_shard.kernels.sampling import SamplingKernel, SamplingMetadata, TorchSamplingKernel, row_chunks
from lorafleet_shard.platform.device import Device
from lorafleet_shard.segments import Ints

ProcessLogits = Callable[[Tensor, Ints], None]  # changes a copy of these lines of the logits


@dataclass(frozen=True)
class SamplerOutput:
    """A step's sampled tokens and logprobs, on the device, with one row for each row of logits."""

    tokens: Tensor
    logprobs: Tensor  # the model's own; 0 where not asked for, and NaN for a row whose logits were not finite
    top_tokens: Tensor  # (rows, the most that any row asked for)
    top_logprobs: Tensor


def choose_sampling_kernel(device: Device) -> SamplingKernel:
    """Imported late, because a CPU installation has no Triton."""
    if device.triton:
        from lorafleet_shard.kernels.triton.sampling_launches import TritonSamplingKernel

        return TritonSamplingKernel(device)
    return TorchSamplingKernel()


class Sampler:
    """Applies the logits processors, has a `SamplingKernel` draw the tokens, and computes the logprobs."""

    def __init__(self, device: Device, kernel: SamplingKernel) -> None:
        self._device = device
        self._kernel = kernel

    def sample(
        self, logits: Tensor, rows: NDArray[np.void], positions: Ints, process_logits: ProcessLogits | None = None
    ) -> SamplerOutput:
        """`rows` holds an `input_batch.ROW` for each row of logits. Those with processors need `process_logits`."""
        vocab = logits.shape[1]
        unprocessed = rows.copy()
        unprocessed["temperature"][rows["has_processors"]] = 0  # here they are only checked for NaN
        tokens, best = self._kernel.sample(logits, SamplingMetadata.of(unprocessed, positions, vocab))
        if process_logits:
            # Penalties take about four times the memory for each of a row's tokens as for each logit.
            for lines in row_chunks(rows["has_processors"], vocab + 4 * int(positions.max()), self._device.kind):
                index = self._device.upload(lines)
                own = logits.index_select(0, index).float()
                process_logits(own, lines)
                processed = self._kernel.sample(own, SamplingMetadata.of(rows[lines], positions[lines], vocab))
                tokens.index_copy_(0, index, processed.tokens)
                best.index_add_(0, index, processed.best * 0)  # NaN if its rules leave no token
        logprobs, *top = self.score(logits, tokens, rows["logprobs"], int(rows["top_logprobs"].max()))
        logprobs += best * 0  # NaN unless the best logit is finite
        return SamplerOutput(tokens, logprobs, *top)

    def score(
        self, logits: Tensor, tokens: Tensor, chosen: NDArray[np.bool_], width: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For the chosen lines: the token's logprob, and the `width` likeliest tokens with theirs."""
        width = min(logits.shape[1], width)
        logprobs = logits.new_zeros(len(chosen), dtype=torch.float32)
        top_tokens = tokens.new_zeros(len(chosen), width)
        top_logprobs = logprobs.new_zeros(len(chosen), width)
        for lines in row_chunks(chosen, logits.shape[1], self._device.kind):
            index = self._device.upload(lines)
            every = logits.index_select(0, index).log_softmax(1, dtype=torch.float32)
            logprobs.index_copy_(0, index, every.gather(1, tokens.index_select(0, index)[:, None])[:, 0])
            if width:
                top = every.topk(width)
                top_tokens.index_copy_(0, index, top.indices)
                top_logprobs.index_copy_(0, index, top.values)
        return logprobs, top_tokens, top_logprobs
