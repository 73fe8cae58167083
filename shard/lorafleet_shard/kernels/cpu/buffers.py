"""Memory for activations that is kept between steps: it costs no page faults, and a graph can rely on its addresses."""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Buffer = NDArray[np.float32]
ROOM = 1.125  # widths within this factor share buffers: with act-order weights, each layer has a width of its own


class Buffers:
    """A buffer has room for the largest step, and is given out again once no tensor uses it."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._free: list[Buffer] = []
        self._by_address: dict[int, Buffer] = {}

    def empty(self, tokens: int, width: int) -> Tensor:
        if tokens > self._most_tokens:
            raise ValueError(f"a step may have {self._most_tokens} tokens, not {tokens}")
        buffer = self._take(self._most_tokens * width)
        rows = buffer[: tokens * width].reshape(tokens, width)  # the tensor and all its views keep this array alive
        weakref.finalize(rows, self._free.append, buffer)
        return torch.from_numpy(rows)

    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory as a tensor from `empty`, which does not keep it from being given out again."""
        return torch.from_numpy(self._by_address[tensor.data_ptr()][: tensor.numel()]).view(tensor.shape)

    def _take(self, size: int) -> Buffer:
        """The one that was freed last is the likeliest to be in a core's cache."""
        for index in reversed(range(len(self._free))):
            if size <= len(self._free[index]) <= size * ROOM**2:
                return self._free.pop(index)
        new = torch.empty(int(size * ROOM), dtype=torch.float32)
        self._by_address[new.data_ptr()] = new.numpy()
        return new.numpy()
