"""Counts what code asks of a device: operators, kernel launches, and the bytes that they touch."""

from collections import Counter

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Operators(TorchDispatchMode):
    """PyTorch's operators, with the bytes of their results, and Triton's launches, which are recorded but not run."""

    def __init__(self, monkeypatch):
        from triton.runtime.interpreter import InterpretedFunction

        super().__init__()
        self.counts = Counter()
        self.bytes_written = 0
        self.grids = []

        def launch(kernel, *_, grid, **__):
            self.counts[kernel.fn.__name__] += 1
            self.grids.append((kernel.fn.__name__, grid))

        monkeypatch.setattr(InterpretedFunction, "run", launch)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view and "empty" not in str(operator):
            self.counts[operator.overloadpacket.__name__] += 1
            self.bytes_written += sum(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def count_reads(monkeypatch, tensor):
    """A tensor of the same shape that says how often interpreted kernels have loaded each element since this call."""
    from triton.runtime.interpreter import interpreter_builder

    reads = torch.zeros(tensor.shape, dtype=torch.int64)
    load = interpreter_builder.create_masked_load

    def counted(pointers, mask, *rest):
        elements = (pointers.data[mask.data].astype(np.int64) - tensor.data_ptr()) // tensor.itemsize
        inside = (elements >= 0) & (elements < tensor.numel())
        np.add.at(reads.numpy().reshape(-1), elements[inside], 1)
        return load(pointers, mask, *rest)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", counted)
    return reads
