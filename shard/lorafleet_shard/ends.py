"""The two ends of the model, embedding and head, with each adapter's own rows and LoRA. See `Reduced.ends`.

The base's tables are shared out among the shards by rows, and each shard has all of an adapter's ends.
They run outside the graphs, adapter by adapter, and never wait for the device.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.adapters.pool import Pool
from lorafleet_shard.kernels import Ints, runs
from lorafleet_shard.models.network import Network
from lorafleet_shard.models.sizes import SAMPLING_ELEMENTS


class Ends:
    def __init__(self, network: Network, pool: Pool, device: str) -> None:
        self._network, self._pool, self._elements = network, pool, SAMPLING_ELEMENTS[device]
        self._widths = [len(shard.share.vocab) for shard in network.model.group]

    def embed(self, tokens: Tensor, slots: Ints) -> Tensor:
        network, pool, adapted = self._network, self._pool, self._pool.has_ends[slots].any()
        if adapted or network.peers.shards > 1:  # a token outside this shard's rows gets zeros
            rows = tokens - network.model.share.vocab.start
            held = rows.clamp(0, len(network.embedding) - 1)
            x = network.peers.sum(network.embedding.index_select(0, held).masked_fill_((rows != held)[:, None], 0))
        else:
            x = network.embedding.index_select(0, tokens)
        for slot, own, ids in self._runs(slots, x, tokens) if adapted else ():
            ends = pool.contents[slot].ends
            if "embed_tokens.ids" in ends:
                replaced = self._ids(slot, "embed_tokens.ids")
                at = torch.searchsorted(replaced, ids).clamp_(max=len(replaced) - 1)
                own.copy_(torch.where((replaced[at] == ids)[:, None], pool.pick(slot, "embed_tokens.rows", at), own))
            if "embed_tokens.tall" in ends:
                own.addmm_(pool.pick(slot, "embed_tokens.tall", ids), pool.read(slot, "embed_tokens.wide"))
            if "embed_tokens.gain" in ends:
                own += own * pool.read(slot, "embed_tokens.gain").T
        return x if (scale := network.model.embedding_scale) == 1 else x.mul_(scale)

    def logits(self, hidden: Tensor, slots: Ints) -> Tensor | None:
        """As wide as the largest vocabulary among the rows. Past its own, a row has minus infinity.

        Every shard must call this, but only the first, which samples, gets the logits.
        """
        network, pool = self._network, self._pool
        logits = network.peers.side_by_side_on_first(network.head(hidden), self._widths)
        if logits is None:
            return None
        if not pool.has_ends[slots].any():
            return self.finish(logits)
        if (added := int(pool.vocab[slots].max()) - logits.shape[1]) > 0:
            logits = F.pad(logits, (0, added))
        for slot, own, x in self._runs(slots, logits, hidden):
            ends, vocab = pool.contents[slot].ends, pool.contents[slot].vocab
            own = own[:, :vocab]
            if "lm_head.ids" in ends:
                ids = self._ids(slot, "lm_head.ids")
                for part, rows in self._slices(slot, "lm_head.rows"):
                    own.index_copy_(1, ids[part], F.linear(x, rows))
            if "lm_head.tall" in ends:
                low = F.linear(x, pool.read(slot, "lm_head.wide"))
                for part, rows in self._slices(slot, "lm_head.tall"):
                    own[:, part] += F.linear(low, rows)
            if "lm_head.gain" in ends:
                own.addcmul_(own, pool.read(slot, "lm_head.gain").T)
            if "lm_head.shift" in ends:
                own += pool.read(slot, "lm_head.shift").T
        self.finish(logits)
        for start, count in zip(*runs(vocabs := pool.vocab[slots]), strict=True):
            logits[start : start + count, vocabs[start] :] = -torch.inf
        return logits

    def finish(self, logits: Tensor) -> Tensor:
        """What the model does after the head's product, in place."""
        model = self._network.model
        if (bias := self._network.head_bias) is not None:
            logits[:, : len(bias)] += bias
        if model.logit_scale != 1:
            logits *= model.logit_scale
        return logits.div_(model.logit_cap).tanh_().mul_(model.logit_cap) if model.logit_cap else logits

    def _runs(self, slots: Ints, first: Tensor, second: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        for start, count in zip(*runs(slots), strict=True):
            if self._pool.has_ends[slots[start]]:
                yield slots[start], first[start : start + count], second[start : start + count]

    def _ids(self, slot: int, name: str) -> Tensor:
        return self._pool.read(slot, name).flatten().clone().view(torch.int32).long()

    def _slices(self, slot: int, name: str) -> Iterator[tuple[slice, Tensor]]:
        """A whole head is too large to gather at once."""
        _, rows, size = self._pool.contents[slot].ends[name]
        for first in range(0, rows, step := max(1, 4 * self._elements // size)):
            part = slice(first, min(first + step, rows))
            yield part, self._pool.read(slot, name, part)
