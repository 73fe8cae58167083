"""A recurrent block in plain PyTorch, in its parallel form, which never builds a state.

A head's state is the sum of what each earlier token wrote, outer(key, update), decayed since. So reading it is causal
attention with no softmax. The kernels go token by token instead, and the two ways share no step.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.kernels import Recurrence

UNIT_LENGTH_EPS = 1e-6


class StateWrites(NamedTuple):
    """What each token of a sequence gave one layer's state. The state at any position follows from these."""

    inputs: Tensor  # (conv_width - 1 + tokens, channels): the convolution's, after rows of zeros
    keys: Tensor  # (value heads, tokens, key_dim)
    updates: Tensor  # (value heads, tokens, value_dim)
    log_decays: Tensor  # (value heads, tokens): summed from the first token on, and therefore in float64

    def states_at(self, position: int) -> tuple[Tensor, Tensor]:
        """What `Workspace.states` should hold after so many tokens, which must be one or more."""
        kept = len(self.inputs) - self.keys.shape[1]
        log_decays = self.log_decays[:, :position, None]
        decayed = self.updates[:, :position] * (log_decays[:, -1:] - log_decays).exp().float()
        return self.inputs[position : position + kept], self.keys[:, :position].mT @ decayed


def recur(qkv: Tensor, gates: Tensor, recurrence: Recurrence, eps: float) -> tuple[Tensor, StateWrites]:
    """`Kernels.recur` for one whole sequence in float32, but for the norm's weight."""
    shape = recurrence.shape
    tokens = len(qkv)
    inputs = F.pad(qkv, (0, 0, shape.conv_width - 1, 0))
    convolved = (inputs.unfold(0, shape.conv_width, 1) * recurrence.conv_weight.T).sum(2)
    if recurrence.conv_bias is not None:
        convolved += recurrence.conv_bias
    q, k, v = F.silu(convolved).split([shape.key_size, shape.key_size, shape.value_size], 1)
    q, k = (_heads(x, shape.num_key_heads).repeat_interleave(shape.values_per_key, 0) for x in (q, k))
    v = _heads(v, shape.num_value_heads)
    z, a, b = gates.tensor_split([shape.value_size, shape.value_size + shape.num_value_heads], 1)

    time_steps = F.softplus(a + recurrence.time_step_bias).T  # (heads, tokens)
    log_decays = (-recurrence.decay_rates[:, None] * time_steps).double().cumsum(1)
    # (heads, reading token, writing token)
    decays = (log_decays[:, :, None] - log_decays[:, None, :]).float().clamp_max(0).exp().tril()
    if recurrence.delta_rule:
        q = _unit_length(q) / shape.key_dim**0.5
        k = _unit_length(k)
        strengths = b.sigmoid().T[:, :, None]
        # Each update is its value less what its key reads of the earlier updates, which is a triangular system.
        recalls = strengths * (k @ k.mT) * decays
        updates = torch.linalg.solve_triangular(recalls, strengths * v, upper=False, unitriangular=True)
    else:
        updates = time_steps[:, :, None] * v
    y = (q @ k.mT * decays) @ updates
    if recurrence.skip is not None:
        y += recurrence.skip[:, None, None] * v

    group = (recurrence.norm_group_size,)
    y = y.transpose(0, 1).reshape(tokens, -1, *group)
    gate = F.silu(z).reshape(y.shape)
    out = F.rms_norm(y, group, None, eps) * gate if recurrence.delta_rule else F.rms_norm(y * gate, group, None, eps)
    return out.flatten(1), StateWrites(inputs, k, updates, log_decays)


def _heads(x: Tensor, num_heads: int) -> Tensor:
    """From (tokens, heads * size) to (heads, tokens, size)."""
    return x.reshape(len(x), num_heads, -1).transpose(0, 1)


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(2, keepdim=True) + UNIT_LENGTH_EPS).rsqrt()
