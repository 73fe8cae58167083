"""Memory for activations that is kept between steps: it costs no page faults, and a graph can rely on its addresses."""

import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Buffers:
    """A buffer has room for the largest step, and is given out again once no tensor uses it."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)  # by width
        self._by_address: dict[int, NDArray[np.float32]] = {}

    def empty(self, tokens: int, width: int) -> Tensor:
        if tokens > self._most_tokens:
            raise ValueError(f"a step may have {self._most_tokens} tokens, not {tokens}")
        free = self._free[width]
        if not free:
            new = torch.empty(self._most_tokens, width, dtype=torch.float32)
            self._by_address[new.data_ptr()] = new.numpy()
            free.append(new.numpy())
        buffer = free.pop()
        rows = buffer[:tokens]  # the tensor and all its views keep this array alive
        weakref.finalize(rows, free.append, buffer)
        return torch.from_numpy(rows)

    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory as a tensor from `empty`, which does not keep it from being given out again."""
        return torch.from_numpy(self._by_address[tensor.data_ptr()][: len(tensor)])
