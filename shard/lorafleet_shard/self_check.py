"""Before a GPU serves anyone: one small batch with a synthetic adapter, through the graphs, against plain PyTorch."""

import math
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_proto import BASE_SLOT
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.adapters.packed import pack
from lorafleet_shard.adapters.reduced import Reduced, Update
from lorafleet_shard.errors import ModelError
from lorafleet_shard.kernels import Attention, Linear, Norm, Projected
from lorafleet_shard.kernels.memory import Memory
from lorafleet_shard.models.description import Description
from lorafleet_shard.models.network import Network
from lorafleet_shard.models.sizes import BLOCK_TOKENS
from lorafleet_shard.runner import Runner

TOKENS, RANK = 20, 20  # more than a block, and more than a tile
LEAST_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.03}


def run(runner: Runner, network: Network) -> None:
    """A prefill and then a decode, for a row with the adapter and a row without."""
    memory, model = runner.memory, network.model
    tokens, updates = draw_tokens(memory), _install_adapter(memory, torch.Generator().manual_seed(0))
    (rows, length), slot = tokens.shape, 1 if memory.capacity.slots else BASE_SLOT
    slots, edges = [slot, BASE_SLOT][:rows], [0, length - 1, length]
    # Steps that are too large for a graph have kernels of their own.
    results = torch.stack([through_kernels(runner, tokens, slots, edges, eager) for eager in (False, True)], 1)

    for ids, slot, found in zip(tokens.to(results.device), slots, results, strict=True):
        own = updates if slot else {}
        exact, rounded = (
            network.forward(runner.ends.embed(ids, np.zeros(length, np.int64)), Plain(memory, own, dtype, length))
            for dtype in (torch.float32, found.dtype)
        )
        # How far rounding alone carries a result depends on the model, so it is measured.
        tolerance = LEAST_TOLERANCE[found.dtype] + 4 * distance(rounded, exact.float(), model)
        if not (off := distance(found, exact.float(), model)) <= tolerance:
            raise ModelError(
                f"the self-check failed on {memory.device.name}: {'with' if own else 'without'} an adapter, the "
                f"kernels differ from plain PyTorch by {off:.3g}, and {tolerance:.3g} is allowed. Answers would "
                "be wrong. Try another --dtype, or other versions of PyTorch and Triton"
            )


def draw_tokens(memory: Memory) -> Tensor:
    """(rows, tokens), as many as fit. They are the same on every shard."""
    capacity = memory.capacity
    rows = min(2, capacity.rows, capacity.blocks)
    length = min(TOKENS, capacity.context, capacity.blocks // rows * BLOCK_TOKENS, capacity.prefill_tokens // rows + 2)
    return torch.randint(memory.model.vocab, (rows, length), generator=torch.Generator().manual_seed(0))


def through_kernels(runner: Runner, tokens: Tensor, slots: list[int], edges: list[int], eager: bool) -> Tensor:
    """(rows, tokens, hidden), by a step from each of the edges to the next. The rows' blocks are interleaved."""
    (rows, length), pieces = tokens.shape, []
    for start, end in pairwise(edges):
        step = pb.StepRequest(rows=range(rows), positions=[start] * rows, counts=[end - start] * rows)
        step.samples.extend([False] * rows)
        step.tokens.extend(tokens[:, start:end].flatten().tolist())
        for row in range(rows) if start == 0 else ():
            step.starts.add(row=row, slot=slots[row])
            for index in range(math.ceil(length / BLOCK_TOKENS)):
                step.new_blocks.extend((row, index, 1 + index * rows + row))
        hidden = runner.forward(checked := runner.accept(step), eager=eager)
        if eager:  # such a step has a shorter way through the last layer, for the tokens that are sampled
            last = checked.batch.firsts + checked.batch.counts - 1
            hidden[last.tolist()] = runner.forward(checked, last, eager)
        pieces.append(hidden.view(rows, end - start, -1)[checked.batch.rows.argsort().tolist()])
    return torch.cat(pieces, 1)


class Plain:
    """The decoder's operations for one whole sequence, with no cache, pool or kernel of this project."""

    def __init__(self, memory: Memory, updates: Mapping[int, Update], dtype: torch.dtype, length: int) -> None:
        self._memory, self._model, self._updates, self._dtype = memory, memory.model, updates, dtype
        self._length = length

    def positions(self) -> Tensor:
        return torch.arange(self._length, device=self._memory.device.where)

    def linear(self, x: Tensor, linear: Linear) -> Projected:
        y = linear.product(x.to(self._memory.device.dtype)).to(self._dtype)
        for module, part in enumerate(y.split(linear.outputs, 1), linear.module):
            if update := self._updates.get(module):
                part += x.to(y) @ update.a.to(y).T @ update.b.to(y).T * update.scale
        return Projected(y)

    def gated(self, x: Tensor, gate_up: Linear) -> Tensor:
        gate, up = self.linear(x, gate_up).y.chunk(2, 1)
        return (F.gelu(gate, approximate="tanh") if self._model.gelu else F.silu(gate)) * up

    def attend(self, qkv: Projected, attention: Attention) -> Tensor:
        model, length = self._model, len(qkv.y)
        heads = qkv.y.to(self._dtype).view(length, -1, model.head_size).transpose(0, 1)
        q, k, v = heads.split([model.heads, model.kv_heads, model.kv_heads])
        if attention.qk_norm is not None:
            q, k = self._norm(q, attention.qk_norm.weight[0]), self._norm(k, attention.qk_norm.weight[1])
        if (angles := self._memory.angles(attention.window)) is not None:
            cos, sin = angles[:length].to(q).chunk(2, 1)
            pieces = (x.tensor_split([cos.shape[1], angles.shape[1]], 2) for x in (q, k))
            q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2) for a, b, rest in pieces)
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        seen = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - (attention.window or length))
        scores = q * attention.scale @ k.mT
        if attention.cap:
            scores = attention.cap * (scores / attention.cap).tanh()
        return torch.matmul(scores.masked_fill(~seen, -torch.inf).softmax(2), v).transpose(0, 1).flatten(1)

    def add_norm(self, residual: Tensor, branch: Projected | None, norm: Norm) -> Tensor:
        if branch is not None:
            residual += branch.y
        return self._norm(residual.to(self._dtype), norm.weight)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, weight.to(x), self._model.norm_eps)


def _install_adapter(memory: Memory, generator: torch.Generator) -> dict[int, Update]:
    """Random weights for the projections of the first layer, as many as fit, in slot 1 and the pool's last pages."""
    pool, model, updates = memory.pool, memory.model, {}
    for module, (inputs, outputs) in enumerate(model.shapes):
        a, b = torch.randn(RANK, inputs, generator=generator), torch.randn(outputs, RANK, generator=generator)
        updates[module] = Update(a / math.sqrt(inputs), b / math.sqrt(RANK), scale=0.5)
    for count in range(len(updates), -1, -1):
        updates = {module: updates[module] for module in range(count)}
        contents, tiles = pack(Reduced(model.vocab, updates), model, pool.layout, memory.device.dtype)
        if memory.capacity.slots and len(tiles) <= memory.capacity.pages:
            pages = list(range(len(pool.pages)))[::-1][: len(tiles)]
            pool.pages[pages] = tiles.to(pool.pages.device)
            pool.describe(1, contents, pages)
            return updates
    return {}


def distance(found: Tensor, expected: Tensor, model: Description) -> float:
    """The largest relative error of any token. Rounding may send a few to other experts, so there it is the median."""
    errors = (found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.median() if model.survey and model.survey.experts else errors.max())
