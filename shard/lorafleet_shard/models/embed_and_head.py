"""The embedding and the head, with each adapter's own rows and LoRA. See `LoRAWeights.embed_and_head`.

The base model's two tables are divided among the shards by rows. Each shard has all of an adapter's changes to them.
They run outside the graphs, and never wait for the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.kernels import EmbedAndHeadKernels
from lorafleet_shard.kernels.cpu.embed_and_head import TorchEmbedAndHead
from lorafleet_shard.lora.pool import LoRAPool
from lorafleet_shard.models.interface import Model
from lorafleet_shard.platform.device import Device
from lorafleet_shard.segments import Ints


def _choose_kernels(pool: LoRAPool, hidden: int, device: Device) -> EmbedAndHeadKernels:
    """Imported late, because a CPU installation has no Triton."""
    if device.triton:
        from lorafleet_shard.kernels.triton.embed_and_head_launches import TritonEmbedAndHead

        return TritonEmbedAndHead(pool, hidden, device)
    return TorchEmbedAndHead(pool)


class EmbedAndHead:
    """Turns token ids into embeddings, and hidden states into logits, each token with its own adapter."""

    def __init__(self, model: Model, pool: LoRAPool, device: Device) -> None:
        self._model = model
        self._pool = pool
        self._device = device
        self._kernels = _choose_kernels(pool, model.config.hidden_size, device)
        self._widths = [len(shard.vocab_range) for shard in model.config.all_shards]

    def embed(self, tokens: Tensor, lora_slots: Ints) -> Tensor:
        model = self._model
        adapted = self._pool.has_embed_and_head[lora_slots].any()
        if adapted or model.collectives.num_shards > 1:  # a token outside this shard's rows gets zeros
            rows = tokens - model.config.vocab_range.start
            held = rows.clamp(0, len(model.embedding) - 1)
            x = model.collectives.all_reduce(
                model.embedding.index_select(0, held).masked_fill_((rows != held)[:, None], 0)
            )
        else:
            x = model.embedding.index_select(0, tokens)
        if adapted:
            self._kernels.adapt_embeddings(x, tokens, lora_slots)
        return x if (scale := model.config.embedding_scale) == 1 else x.mul_(scale)

    def logits(self, hidden: Tensor, lora_slots: Ints) -> Tensor | None:
        """As wide as the largest vocabulary among the rows. Past its own, a row has minus infinity.

        Every shard must call this, but only the first, which samples, gets the logits.
        """
        logits = self._model.collectives.gather(self._model.lm_head(hidden), self._widths)
        if logits is None:
            return None
        if not self._pool.has_embed_and_head[lora_slots].any():
            return self.postprocess_logits(logits)
        vocabs = self._pool.vocab_sizes[lora_slots]
        added = int(vocabs.max()) - logits.shape[1]
        logits = F.pad(logits, (0, added)) if added > 0 else logits.contiguous()
        self._kernels.adapt_logits(logits, hidden, lora_slots)
        self.postprocess_logits(logits)
        if (shared := int(vocabs.min())) < logits.shape[1]:
            tokens = torch.arange(shared, logits.shape[1], device=logits.device)
            logits[:, shared:].masked_fill_(tokens >= self._device.upload(vocabs)[:, None], -torch.inf)
        return logits

    def postprocess_logits(self, logits: Tensor) -> Tensor:
        """What the model does after the head's matmul, in place."""
        model_config = self._model.config
        if (bias := self._model.head_bias) is not None:
            logits[:, : len(bias)] += bias
        if model_config.logit_scale != 1:
            logits *= model_config.logit_scale
        if cap := model_config.final_logit_softcapping:
            logits.div_(cap).tanh_().mul_(cap)
        return logits
