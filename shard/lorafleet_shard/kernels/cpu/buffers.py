"""A caching allocator for activations.

Its memory is kept between steps, so a step pays for no page faults, and a recorded graph can rely on the addresses.
"""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Buffer = NDArray[np.float32]
# A new buffer is this much larger than was asked for, so that similar widths can share it. With GPTQ's act-order
# weights, each layer has a width of its own.
HEADROOM = 1.125


class ActivationBuffers:
    """Gives out float32 tensors. Each buffer has room for the largest step, and is reused once no tensor views it."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._free: list[Buffer] = []
        self._by_address: dict[int, Buffer] = {}

    def empty(self, tokens: int, width: int) -> Tensor:
        """An uninitialised tensor of shape (tokens, width)."""
        if tokens > self._max_tokens:
            raise ValueError(f"a step may have {self._max_tokens} tokens, not {tokens}")
        buffer = self._take(self._max_tokens * width)
        rows = buffer[: tokens * width].reshape(tokens, width)  # the tensor and all its views keep this array alive
        weakref.finalize(rows, self._free.append, buffer)
        return torch.from_numpy(rows)

    def alias(self, tensor: Tensor) -> Tensor:
        """A view of a tensor from `empty` that does not keep its buffer from being reused, for a graph's result."""
        buffer = self._by_address[tensor.data_ptr()]
        return torch.from_numpy(buffer[: tensor.numel()]).view(tensor.shape)

    def _take(self, size: int) -> Buffer:
        """Finds or allocates a buffer. It prefers the one freed last, which is likeliest to be in a core's cache."""
        for index in reversed(range(len(self._free))):
            if size <= len(self._free[index]) <= size * HEADROOM**2:
                return self._free.pop(index)
        new = torch.empty(int(size * HEADROOM), dtype=torch.float32)
        self._by_address[new.data_ptr()] = new.numpy()
        return new.numpy()
