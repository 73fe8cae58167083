"""The two ends of the model, embedding and head, with each adapter's own rows and LoRA. See `LoRAWeights.ends`.

The base's tables are shared out among the shards by rows, and each shard has all of an adapter's ends.
They run outside the graphs, and never wait for the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.kernels import EndKernels
from lorafleet_shard.kernels.cpu.embed_and_head import PlainEnds
from lorafleet_shard.lora.pool import Pool
from lorafleet_shard.models.interface import Network
from lorafleet_shard.platform.device import Device
from lorafleet_shard.segments import Ints


def _choose_kernels(pool: Pool, hidden: int, device: Device) -> EndKernels:
    """Imported late, because a CPU installation has no Triton."""
    if device.triton:
        from lorafleet_shard.kernels.triton.embed_and_head_launches import BatchedEnds

        return BatchedEnds(pool, hidden, device)
    return PlainEnds(pool)


class EmbedAndHead:
    def __init__(self, network: Network, pool: Pool, device: Device) -> None:
        self._network = network
        self._pool = pool
        self._device = device
        self._kernels = _choose_kernels(pool, network.model.hidden, device)
        self._widths = [len(shard.share.vocab) for shard in network.model.group]

    def embed(self, tokens: Tensor, slots: Ints) -> Tensor:
        network = self._network
        adapted = self._pool.has_ends[slots].any()
        if adapted or network.peers.shards > 1:  # a token outside this shard's rows gets zeros
            rows = tokens - network.model.share.vocab.start
            held = rows.clamp(0, len(network.embedding) - 1)
            x = network.peers.all_reduce(
                network.embedding.index_select(0, held).masked_fill_((rows != held)[:, None], 0)
            )
        else:
            x = network.embedding.index_select(0, tokens)
        if adapted:
            self._kernels.adapt_embeddings(x, tokens, slots)
        return x if (scale := network.model.embedding_scale) == 1 else x.mul_(scale)

    def logits(self, hidden: Tensor, slots: Ints) -> Tensor | None:
        """As wide as the largest vocabulary among the rows. Past its own, a row has minus infinity.

        Every shard must call this, but only the first, which samples, gets the logits.
        """
        logits = self._network.peers.side_by_side_on_first(self._network.head(hidden), self._widths)
        if logits is None:
            return None
        if not self._pool.has_ends[slots].any():
            return self.finish(logits)
        vocabs = self._pool.vocab[slots]
        added = int(vocabs.max()) - logits.shape[1]
        logits = F.pad(logits, (0, added)) if added > 0 else logits.contiguous()
        self._kernels.adapt_logits(logits, hidden, slots)
        self.finish(logits)
        if (shared := int(vocabs.min())) < logits.shape[1]:
            tokens = torch.arange(shared, logits.shape[1], device=logits.device)
            logits[:, shared:].masked_fill_(tokens >= self._device.upload(vocabs)[:, None], -torch.inf)
        return logits

    def finish(self, logits: Tensor) -> Tensor:
        """What the model does after the head's product, in place."""
        model = self._network.model
        if (bias := self._network.head_bias) is not None:
            logits[:, : len(bias)] += bias
        if model.logit_scale != 1:
            logits *= model.logit_scale
        return logits.div_(model.logit_cap).tanh_().mul_(model.logit_cap) if model.logit_cap else logits
