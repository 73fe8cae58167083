"""Latent attention in plain PyTorch, as it is trained: the latents are expanded into each head's keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.kernels import LatentAttention, Linear


def kv_b_proj(attention: LatentAttention) -> Linear:
    """The linear layer that the kernels fold away."""
    weight = torch.cat([attention.key_weight, attention.value_weight.mT], 1).flatten(0, 1)
    return Linear(lambda x: F.linear(x, weight), first_module=attention.module, output_sizes=(len(weight),))


def rotate(x: Tensor, cos_sin: Tensor, interleave: bool) -> Tensor:
    """RoPE on (..., tokens, rope_size). The result has the first element of every pair, and then the second."""
    cos, sin = cos_sin.to(x).chunk(2, 1)
    first, second = (x[..., 0::2], x[..., 1::2]) if interleave else x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def attend_expanded(
    queries: Tensor, expanded: Tensor, rope_keys: Tensor, cos_sin: Tensor, attention: LatentAttention
) -> Tensor:
    """`expanded` is the output of kv_b_proj, and `rope_keys` are rotated already. Each has a row for each token."""
    heads, key_size, value_size, _, rope_size = attention.sizes
    contents, rope_queries = queries.unflatten(1, (heads, -1)).transpose(0, 1).split([key_size, rope_size], 2)
    keys, values = expanded.unflatten(1, (heads, -1)).transpose(0, 1).split([key_size, value_size], 2)
    rope_queries = rotate(rope_queries, cos_sin, attention.rope_interleave)
    scores = contents * attention.scale @ keys.mT + rope_queries * attention.scale @ rope_keys.T
    visible = torch.ones_like(scores[0], dtype=torch.bool).tril()
    weights = scores.masked_fill(~visible, -torch.inf).softmax(2)
    return torch.matmul(weights, values).transpose(0, 1).flatten(1)
