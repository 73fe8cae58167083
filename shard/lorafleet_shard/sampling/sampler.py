"""The sampler: each row's next token and its logprobs, computed on the device and without waiting for it.

Its options are the fields of shard.proto's `Sampling`. Those that shape the draw are applied in `kernels/sampling.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_shard.kernels.sampling import SamplingKernel, SamplingMetadata, TorchSamplingKernel, row_chunks
from lorafleet_shard.platform.device import Device
from lorafleet_shard.segments import Ints

# Takes a float32 copy of some rows of the logits, and those rows' indices. It changes the copy in place.
ProcessLogits = Callable[[Tensor, Ints], None]


@dataclass(frozen=True)
class SamplerOutput:
    """A step's sampled tokens and logprobs, on the device, with one row for each row of logits."""

    tokens: Tensor  # (rows,)
    # (rows,): the model's own, or 0 where not asked for. Two values mark a row that cannot go on: NaN if its logits
    # were not finite, and plus infinity if its logits processors have left no token.
    logprobs: Tensor
    top_tokens: Tensor  # (rows, the most alternatives that any row asked for)
    top_logprobs: Tensor  # of `top_tokens`


def choose_sampling_kernel(device: Device) -> SamplingKernel:
    """The Triton kernel is imported late, because a CPU installation has no Triton."""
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
        """Samples from `logits` (rows, vocabulary), which it leaves as they are, so logprobs are the model's own.

        For each row of logits, `rows` has its `input_batch.ROW`, and `positions` the position of the token to be drawn.
        `process_logits` is needed if any row has logits processors.
        """
        vocab_size = logits.shape[1]
        # Rows with processors are drawn again below. The first pass only checks them for NaN, and greedy is cheapest.
        first_pass = rows.copy()
        first_pass["temperature"][rows["has_processors"]] = 0
        tokens, best = self._kernel.sample(logits, SamplingMetadata.of(first_pass, positions, vocab_size))
        no_token_left = None
        if process_logits:
            no_token_left = torch.zeros_like(tokens, dtype=torch.bool)
            # Penalties take about four times as much memory for each of a row's tokens as for each logit.
            row_elements = vocab_size + 4 * int(positions.max())
            for chunk in row_chunks(rows["has_processors"], row_elements, self._device.kind):
                index = self._device.upload(chunk)
                processed = logits.index_select(0, index).float()
                process_logits(processed, chunk)
                drawn = self._kernel.sample(processed, SamplingMetadata.of(rows[chunk], positions[chunk], vocab_size))
                tokens.index_copy_(0, index, drawn.tokens)
                no_token_left.index_copy_(0, index, ~drawn.best.isfinite())
        num_top = int(rows["top_logprobs"].max())
        logprobs, top_tokens, top_logprobs = self.score(logits, tokens, rows["logprobs"], num_top)
        if no_token_left is not None:
            logprobs.masked_fill_(no_token_left, torch.inf)
        # Zero times infinity or NaN is NaN. That marks the broken rows with no need to wait for the device.
        logprobs += best * 0
        return SamplerOutput(tokens, logprobs, top_tokens, top_logprobs)

    def score(
        self, logits: Tensor, tokens: Tensor, wanted: NDArray[np.bool_], num_top: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The logprobs of `tokens` (rows,), then the likeliest tokens and their logprobs, each (rows, num_top).

        Rows that are not `wanted` get zeros.
        """
        num_top = min(logits.shape[1], num_top)
        logprobs = logits.new_zeros(len(wanted), dtype=torch.float32)
        top_tokens = tokens.new_zeros(len(wanted), num_top)
        top_logprobs = logprobs.new_zeros(len(wanted), num_top)
        for chunk in row_chunks(wanted, logits.shape[1], self._device.kind):
            index = self._device.upload(chunk)
            all_logprobs = logits.index_select(0, index).log_softmax(1, dtype=torch.float32)
            chunk_tokens = tokens.index_select(0, index)[:, None]
            logprobs.index_copy_(0, index, all_logprobs.gather(1, chunk_tokens)[:, 0])
            if num_top:
                top = all_logprobs.topk(num_top)
                top_tokens.index_copy_(0, index, top.indices)
                top_logprobs.index_copy_(0, index, top.values)
        return logprobs, top_tokens, top_logprobs
