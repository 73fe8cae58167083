"""Paged attention on a CPU: PyTorch's fused attention for prompts, and a shorter way for single tokens."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_shard.kernels import Batch, Ints, Layer
from lorafleet_shard.kernels.memory import Memory
from lorafleet_shard.models.sizes import BLOCK_TOKENS, CPU_QUERY_TILE

GROUP_POSITIONS = 2048  # keys gathered at once for several rows: about what stays in a core's cache


class Decodes(NamedTuple):
    """Single tokens whose pasts have about the same length, padded to the longest."""

    tokens: Tensor
    places: Tensor  # (tokens x longest)
    mask: Tensor  # (tokens, 1, 1, longest)


class Prompt(NamedTuple):
    first: int
    length: int
    places: Tensor  # all that its tokens see, ending with their own


class Attention:
    """Works out once for a step what each token sees; `attend` then serves every layer."""

    def __init__(self, memory: Memory, batch: Batch, blocks: NDArray[np.int32]) -> None:
        self._memory, self._batch, self._blocks = memory, batch, blocks
        self._places = torch.from_numpy(batch.places)
        cos, sin = memory.angles[torch.from_numpy(batch.positions), None].to(memory.device.dtype).chunk(2, -1)
        self._cos, self._sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        self._plans = {window: self._plan(window) for window in set(memory.model.windows)}

    def attend(self, qkv: Tensor, layer: Layer) -> Tensor:
        model = self._memory.model
        heads, kv_heads, size = model.heads, model.kv_heads, model.head_size
        qk, value = qkv.view(len(qkv), -1, size).split([heads + kv_heads, kv_heads], 1)
        if layer.qk_norm is not None:
            pieces = zip(qk.split([heads, kv_heads], 1), layer.qk_norm.weight, strict=True)
            qk = torch.cat([F.rms_norm(x, (size,), weight, model.norm_eps) for x, weight in pieces], 1)
        query, key = (qk * self._cos).addcmul_(qk.roll(size // 2, -1), self._sin).split([heads, kv_heads], 1)
        keys, values = self._memory.kv[layer.index]
        keys.index_copy_(0, self._places, key)
        values.index_copy_(0, self._places, value)

        out = qkv.new_empty(len(qkv), heads * size)
        decodes, prompts = self._plans[layer.window]
        for group in decodes:
            out.index_copy_(0, group.tokens, _attend_decodes(query.index_select(0, group.tokens), keys, values, group))
        for first, count, places in prompts:
            k, v = (cache.index_select(0, places).transpose(0, 1)[None] for cache in (keys, values))
            _attend_prompt(query[first : first + count], k, v, out[first : first + count], layer.window)
        return out

    def _plan(self, window: int) -> tuple[list[Decodes], list[Prompt]]:
        batch = self._batch
        ends = batch.starts + batch.counts
        begins = np.maximum(batch.starts + 1 - window, 0) if window else np.zeros_like(ends)
        prompts = [
            Prompt(batch.firsts[i], batch.counts[i], self._locate(batch.rows[[i]], np.arange(begins[i], ends[i])[None]))
            for i in np.flatnonzero(batch.counts > 1)
        ]
        lengths = ends - begins
        singles = np.flatnonzero(batch.counts == 1)
        singles = singles[np.argsort(-lengths[singles])]
        decodes = []
        while len(singles):
            longest = lengths[singles[0]]
            fit = max(1, min(GROUP_POSITIONS, 2 * self._memory.capacity.context) // longest)
            group, singles = singles[:fit], singles[fit:]
            positions, last = begins[group, None] + np.arange(longest), ends[group, None] - 1
            mask = torch.zeros(positions.shape, dtype=self._memory.device.dtype)
            mask.masked_fill_(torch.from_numpy(positions > last), -torch.inf)
            # Padding repeats the row's own last key: a stranger's could be NaN, which no mask removes.
            places = self._locate(batch.rows[group], np.minimum(positions, last))
            decodes.append(Decodes(torch.from_numpy(batch.firsts[group]), places, mask[:, None, None]))
        return decodes, prompts

    def _locate(self, rows: Ints, positions: Ints) -> Tensor:
        blocks = self._blocks[rows[:, None], positions // BLOCK_TOKENS].astype(np.int64)
        return torch.from_numpy((blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS).ravel())


def _attend_decodes(query: Tensor, keys: Tensor, values: Tensor, group: Decodes) -> Tensor:
    """Keys are gathered once for all the query heads of a KV head. Values are summed where they lie."""
    (tokens, heads, size), kv_heads, longest = query.shape, keys.shape[1], group.mask.shape[-1]
    lines = torch.add(torch.arange(kv_heads)[:, None, None], group.places.view(tokens, 1, 1, -1), alpha=kv_heads)
    gathered = keys.view(-1, size).index_select(0, lines.view(-1)).view(tokens, kv_heads, longest, size)
    scores = query.view(tokens, kv_heads, -1, size).float() @ gathered.mT.float()
    weights = torch.add(group.mask, scores, alpha=size**-0.5).softmax(3).to(values.dtype)
    offsets = torch.arange(0, weights.numel(), longest)
    sums = torch.embedding_bag(
        values.view(-1, size), lines.expand_as(weights).flatten(), offsets, per_sample_weights=weights.view(-1)
    )
    return sums[0].view(tokens, heads * size)


def _attend_prompt(query: Tensor, keys: Tensor, values: Tensor, out: Tensor, window: int) -> None:
    """The queries are the last positions of the keys. Tiles bound the mask, and skip keys that it would hide."""
    before = keys.shape[2] - len(query)
    for first in range(0, len(query), CPU_QUERY_TILE):
        tile = query[first : first + CPU_QUERY_TILE]
        start = before + first
        seen = slice(max(0, start + 1 - window) if window else 0, start + len(tile))
        mask = torch.ones(len(tile), seen.stop - seen.start, dtype=torch.bool).tril_(start - seen.start)
        if window:
            mask.triu_(start - seen.start + 1 - window)
        attended = F.scaled_dot_product_attention(
            tile.transpose(0, 1)[None], keys[:, :, seen], values[:, :, seen], mask, enable_gqa=True
        )
        out[first : first + len(tile)].view_as(tile).copy_(attended[0].transpose(0, 1))
