"""Paged attention on a CPU: PyTorch's fused attention for prompts, and a shorter way for single tokens."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_shard.kernels import Attention, Batch, Ints
from lorafleet_shard.kernels.memory import Memory
from lorafleet_shard.models.scratch.cpu import CPU_QUERY_TILE
from lorafleet_shard.models.sizes import BLOCK_TOKENS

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


class Turn(NamedTuple):
    """x becomes x * cos + x.roll(half) * sin."""

    cos: Tensor
    sin: Tensor


class Cache:
    """Works out once for a step what each token sees; `attend` then serves every layer."""

    def __init__(self, memory: Memory, batch: Batch, blocks: NDArray[np.int32]) -> None:
        self._memory, self._batch, self._blocks = memory, batch, blocks
        self._places = torch.from_numpy(batch.places)
        self._plans: dict[int, tuple[Turn | None, list[Decodes], list[Prompt]]] = {}  # by window

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        model = self._memory.model
        heads, kv_heads, size = model.heads, model.kv_heads, model.head_size
        qk, value = qkv.view(len(qkv), -1, size).split([heads + kv_heads, kv_heads], 1)
        if attention.qk_norm is not None:
            pieces = zip(qk.split([heads, kv_heads], 1), attention.qk_norm.weight, strict=True)
            qk = torch.cat([F.rms_norm(x, (size,), weight, model.norm_eps) for x, weight in pieces], 1)
        if (window := attention.window) not in self._plans:
            self._plans[window] = self._turn(window), *self._plan(window)
        turn, decodes, prompts = self._plans[window]
        query, key = (_rotate(qk, turn) if turn else qk).split([heads, kv_heads], 1)
        keys, values = self._memory.kv[attention.layer]
        keys.index_copy_(0, self._places, key)
        values.index_copy_(0, self._places, value)

        out = qkv.new_empty(len(qkv), heads * size)
        for group in decodes:
            own = query.index_select(0, group.tokens)
            out.index_copy_(0, group.tokens, _attend_decodes(own, keys, values, group, attention))
        for first, count, places in prompts:
            k, v = (cache.index_select(0, places).transpose(0, 1)[None] for cache in (keys, values))
            _attend_prompt(query[first : first + count], k, v, out[first : first + count], attention)
        return out

    def _turn(self, window: int) -> Turn | None:
        if (angles := self._memory.angles(window)) is None:
            return None
        cos, sin = angles[torch.from_numpy(self._batch.positions), None].to(self._memory.device.dtype).chunk(2, -1)
        return Turn(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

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


def _rotate(x: Tensor, turn: Turn) -> Tensor:
    if (size := turn.cos.shape[-1]) < x.shape[-1]:
        return torch.cat([_rotate(x[..., :size], turn), x[..., size:]], -1)
    return (x * turn.cos).addcmul_(x.roll(size // 2, -1), turn.sin)


def _capped(scores: Tensor, attention: Attention) -> Tensor:
    """In place, and not yet scaled."""
    cap = attention.cap / attention.scale
    return scores.div_(cap).tanh_().mul_(cap) if cap else scores


def _attend_decodes(query: Tensor, keys: Tensor, values: Tensor, group: Decodes, attention: Attention) -> Tensor:
    """Keys are gathered once for all the query heads of a KV head. Values are summed where they lie."""
    (tokens, heads, size), kv_heads, longest = query.shape, keys.shape[1], group.mask.shape[-1]
    lines = torch.add(torch.arange(kv_heads)[:, None, None], group.places.view(tokens, 1, 1, -1), alpha=kv_heads)
    gathered = keys.view(-1, size).index_select(0, lines.view(-1)).view(tokens, kv_heads, longest, size)
    scores = query.view(tokens, kv_heads, -1, size).float() @ gathered.mT.float()
    weights = torch.add(group.mask, _capped(scores, attention), alpha=attention.scale).softmax(3).to(values.dtype)
    offsets = torch.arange(0, weights.numel(), longest)
    sums = torch.embedding_bag(
        values.view(-1, size), lines.expand_as(weights).flatten(), offsets, per_sample_weights=weights.view(-1)
    )
    return sums[0].view(tokens, heads * size)


def _attend_prompt(query: Tensor, keys: Tensor, values: Tensor, out: Tensor, attention: Attention) -> None:
    """The queries are the last positions of the keys. Tiles bound the mask, and skip keys that it would hide."""
    before, window = keys.shape[2] - len(query), attention.window
    for first in range(0, len(query), CPU_QUERY_TILE):
        tile = query[first : first + CPU_QUERY_TILE]
        start = before + first
        seen = slice(max(0, start + 1 - window) if window else 0, start + len(tile))
        mask = torch.ones(len(tile), seen.stop - seen.start, dtype=torch.bool).tril_(start - seen.start)
        if window:
            mask.triu_(start - seen.start + 1 - window)
        q, k, v = tile.transpose(0, 1), keys[:, :, seen], values[:, :, seen]
        own = out[first : first + len(tile)].view_as(tile).transpose(0, 1)
        if not attention.cap:
            own.copy_(F.scaled_dot_product_attention(q[None], k, v, mask, scale=attention.scale, enable_gqa=True)[0])
            continue
        for head in range(len(q)):  # the fused operator has no cap; one head at a time bounds the scores
            kv_head = head * k.shape[1] // len(q)
            scores = _capped(q[head].float() @ k[0, kv_head].T.float(), attention).mul_(attention.scale)
            own[head] = scores.masked_fill_(~mask, -torch.inf).softmax(1).to(v.dtype) @ v[0, kv_head]
