"""LoRA on a CPU, straight from the paged pool, where a tile is a stretch of one row of A or of B transposed.

An adapter with many tokens in the step has its matrices gathered for ordinary products. For the
others, which is the usual case in decode, that would cost a dozen small calls for each adapter
and layer. They share two embedding-bag calls for each linear layer instead, which read the tiles
where they lie, whatever the ranks.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_proto import BASE_SLOT
from lorafleet_shard.adapters.pool import Pool
from lorafleet_shard.kernels import Ints, Linear, ramps, runs
from lorafleet_shard.models.description import Description
from lorafleet_shard.models.scratch.cpu import CPU_INDEX_SHARE

FEW_TOKENS = 4
INDEX_BYTES = 24  # kept, and needed while building, for each tile that a bag names

# out[i] = dot(grad[bag[i]], weight[indices[i]]): the one operator that multiplies by rows without copying them.
_dot_rows = torch.ops.aten._embedding_bag_per_sample_weights_backward.default


class Span(NamedTuple):
    """The tokens of one adapter."""

    tokens: slice
    table: list[list[int]]
    tiles: Tensor  # where each of the adapter's tiles lies in the pool


class Bags(NamedTuple):
    """For one linear layer. `low` is x @ A for each (token, projection, rank), joined."""

    a_tiles: Tensor  # by (element of low, input column)
    a_inputs: Tensor  # the (token, input column) that each meets
    b_tiles: Tensor  # by (token, output column, rank)
    b_weights: Tensor  # the element of low that each is multiplied by
    b_offsets: Tensor  # where each (token, output column) begins


class Lora:
    def __init__(self, model: Description, pool: Pool) -> None:
        self._model, self._pool, self._width = model, pool, pool.layout.width
        self._tiles = pool.pages.view(-1, self._width)
        self._tables, self._page_table = pool.modules.numpy(), pool.page_table.numpy()
        self._columns = np.array(model.shapes * model.layers) // self._width  # (modules, inputs and outputs)
        self._planned: tuple[int, bytes] | None = None
        self._spans: list[Span] = []
        self._bagged: Tensor | None = None  # the tokens that go by bags, unless all do
        self._bags: dict[int, Bags] = {}

    def plan(self, slots: Ints) -> None:
        """`slots` has each token's adapter. The plan of a decode step usually serves the next one too."""
        key = self._pool.loads, slots.tobytes()
        if key == self._planned:
            return
        self._planned, self._spans, self._bags = key, [], {}
        room = self._pool.pages.nbytes // CPU_INDEX_SHARE // INDEX_BYTES
        bagged: list[int] = []
        for first, count in zip(*runs(slots), strict=True):
            if (slot := slots[first]) == BASE_SLOT:
                continue
            tiles = int(self._tables[slot, :, 2] @ self._columns.sum(1))
            if count <= FEW_TOKENS and count * tiles <= room:
                room -= count * tiles
                bagged += range(first, first + count)
            else:
                places = torch.from_numpy(self._locate(slot, np.arange(tiles)))
                self._spans.append(Span(slice(first, first + count), self._tables[slot].tolist(), places))
        self._bagged = torch.tensor(bagged) if len(bagged) < len(slots) else None
        for parts in self._model.fused if bagged else ():
            self._bags |= self._plan_bags(slots[bagged], parts)

    def add(self, y: Tensor, x: Tensor, linear: Linear) -> None:
        """y += x @ A @ B, each token with its own adapter."""
        if bags := self._bags.get(linear.module):
            inputs = (x if self._bagged is None else x.index_select(0, self._bagged)).reshape(-1, self._width)
            dots = _dot_rows(inputs, self._tiles, bags.a_tiles, bags.b_offsets, bags.a_inputs, 0)
            weights = dots.view(-1, x.shape[1] // self._width).sum(1).index_select(0, bags.b_weights)
            delta = torch.embedding_bag(self._tiles, bags.b_tiles, bags.b_offsets, per_sample_weights=weights)[0]
            if self._bagged is None:
                y += delta.view_as(y)
            else:
                y.index_add_(0, self._bagged, delta.view(-1, y.shape[1]))
        for tokens, table, tiles in self._spans:
            column = 0
            for module, outputs in enumerate(linear.outputs, linear.module):
                a, b, rank = table[module]
                if rank:
                    both = self._tiles.index_select(0, tiles[a : b + rank * outputs // self._width])
                    low = F.linear(x[tokens], both[: b - a].view(rank, -1))
                    y[tokens, column : column + outputs].addmm_(low, both[b - a :].view(rank, -1))
                column += outputs

    def _plan_bags(self, slots: Ints, parts: range) -> dict[int, Bags]:
        """One kind of linear layer, for all layers at once. A line is a (layer, token, projection)."""
        layers, tokens, projections = self._model.layers, len(slots), len(self._model.projections)
        tables = self._tables[slots].reshape(tokens, layers, projections, 3)[:, :, parts.start : parts.stop]
        a_first, b_first, ranks = tables.transpose(3, 1, 0, 2).reshape(3, -1)
        layer, token, part = np.indices((layers, tokens, len(parts))).reshape(3, -1)
        inputs, outputs = self._columns[parts.start, 0], self._columns[parts.start + part, 1]
        layer_ranks = ranks.reshape(layers, -1).sum(1)
        low_first = np.cumsum(ranks) - ranks - (np.cumsum(layer_ranks) - layer_ranks)[layer]

        line, nth = np.repeat(np.arange(len(ranks)), ranks * inputs), ramps(ranks * inputs)
        a_tiles = self._locate(slots[token][line], a_first[line] + nth)
        a_inputs = token[line] * inputs + nth % inputs

        bag_line, column = np.repeat(np.arange(len(ranks)), outputs), ramps(outputs)
        sizes = ranks[bag_line]
        line, rank = np.repeat(bag_line, sizes), ramps(sizes)
        b_tiles = self._locate(slots[token][line], np.repeat(b_first[bag_line] + column, sizes) + rank * outputs[line])
        b_weights = low_first[line] + rank
        sizes = sizes.reshape(layers, -1)
        offsets = torch.from_numpy(np.cumsum(sizes, 1) - sizes)

        a = [torch.from_numpy(index).split((layer_ranks * inputs).tolist()) for index in (a_tiles, a_inputs)]
        b = [torch.from_numpy(index).split(sizes.sum(1).tolist()) for index in (b_tiles, b_weights)]
        return {
            i * projections + parts.start: Bags(a[0][i], a[1][i], b[0][i], b[1][i], offsets[i])
            for i in np.flatnonzero(layer_ranks).tolist()
        }

    def _locate(self, slots: Ints, tiles: Ints) -> Ints:
        page, within = np.divmod(tiles, self._pool.layout.page_tiles)
        places: Ints = self._page_table[slots, page].astype(np.int64) * self._pool.layout.page_tiles + within
        return places
