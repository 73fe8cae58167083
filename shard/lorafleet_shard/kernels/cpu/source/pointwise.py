"""The kernels between the matrix products: norms and activations. A job has some of the tokens."""

import math

import numpy as np

from lorafleet_shard.kernels.cpu.source.jit import inline, share
from lorafleet_shard.kernels.cpu.source.pointers import Floats, Stored, is_given
from lorafleet_shard.kernels.cpu.source.tiles import PANEL
from lorafleet_shard.kernels.cpu.source.vectors import load_some, store_some, times_sigmoid

# GELU in its tanh form is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


@inline
def inverse_rms(x: Floats, size: int, eps: float) -> np.float32:
    squares = np.float32(0)
    for i in range(size):
        squares += x[i] * x[i]
    return np.float32(1 / math.sqrt(squares / size + eps))


@inline
def add_norm(
    job: int, jobs: int, residual: Floats, branch: Floats, out: Floats, tokens: int, size: int,
    weight: Stored, eps: float,
) -> None:  # fmt: skip
    """residual += branch, if there is one; out = the RMS norm of residual. All are (tokens, size)."""
    start, stop = share(job, jobs, tokens)
    for token in range(start, stop):
        own = residual + token * size
        if is_given(branch):
            for i in range(size):
                own[i] += branch[token * size + i]
        gain = inverse_rms(own, size, eps)
        for i in range(size):
            out[token * size + i] = own[i] * gain * weight[i]


@inline
def activate(job: int, jobs: int, gate_up: Floats, out: Floats, tokens: int, size: int, gelu: int) -> None:
    """out (tokens, size) = SiLU or GELU of gate, times up, from gate_up (tokens, 2 * size)."""
    start, stop = share(job, jobs, tokens)
    for token in range(start, stop):
        own = gate_up + token * 2 * size
        for at in range(0, size, PANEL):
            gate = load_some(own + at, PANEL, size - at)
            up = load_some(own + (size + at), PANEL, size - at)
            x = gate * (gate * gate * GELU_CUBIC + GELU_LINEAR) if gelu else gate
            store_some(out + (token * size + at), times_sigmoid(gate, x) * up, size - at)
