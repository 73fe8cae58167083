"""The input embedding and the LM head, with each adapter's own rows and LoRA. See `LoRAWeights.embed_and_head`.

Both are vocabulary-parallel: each shard holds some tokens' rows of the base model's two matrices, but all of an
adapter's changes to them. They run outside the graphs, and never wait for the device.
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


def _choose_kernels(pool: LoRAPool, hidden_size: int, device: Device) -> EmbedAndHeadKernels:
    """The Triton kernels are imported late, because a CPU installation has no Triton."""
    if device.triton:
        from lorafleet_shard.kernels.triton.embed_and_head_launches import TritonEmbedAndHead

        return TritonEmbedAndHead(pool, hidden_size, device)
    return TorchEmbedAndHead(pool)


class EmbedAndHead:
    """Turns token ids into embeddings, and hidden states into logits, each token with its own adapter."""

    def __init__(self, model: Model, pool: LoRAPool, device: Device) -> None:
        self._model = model
        self._pool = pool
        self._device = device
        self._kernels = _choose_kernels(pool, model.config.hidden_size, device)
        self._shard_vocab_sizes = [len(shard.vocab_range) for shard in model.config.all_shards]

    def embed(self, tokens: Tensor, lora_slots: Ints) -> Tensor:
        """From token ids (tokens,) to embeddings (tokens, hidden_size)."""
        model = self._model
        adapted = self._pool.has_embed_and_head[lora_slots].any()
        if adapted or model.collectives.num_shards > 1:
            # A token that another shard holds, or that an adapter has added, gets zeros here.
            rows = tokens - model.config.vocab_range.start
            clamped = rows.clamp(0, len(model.embedding) - 1)
            x = model.embedding.index_select(0, clamped).masked_fill_((rows != clamped)[:, None], 0)
            x = model.collectives.all_reduce(x)
        else:
            x = model.embedding.index_select(0, tokens)
        if adapted:
            self._kernels.adapt_embeddings(x, tokens, lora_slots)
        if model.config.embedding_scale != 1:
            x.mul_(model.config.embedding_scale)
        return x

    def logits(self, hidden: Tensor, lora_slots: Ints) -> Tensor | None:
        """From hidden states (rows, hidden_size) to logits (rows, the largest vocabulary among the rows' adapters).

        Adapters may add tokens. Past the end of its own vocabulary, a row has minus infinity.
        Every shard must call this, but only the first, which samples, gets the logits.
        """
        logits = self._model.collectives.gather(self._model.lm_head(hidden), self._shard_vocab_sizes)
        if logits is None:
            return None
        if not self._pool.has_embed_and_head[lora_slots].any():
            return self.postprocess_logits(logits)
        vocab_sizes = self._pool.vocab_sizes[lora_slots]
        added_tokens = int(vocab_sizes.max()) - logits.shape[1]
        logits = F.pad(logits, (0, added_tokens)) if added_tokens > 0 else logits.contiguous()
        self._kernels.adapt_logits(logits, hidden, lora_slots)
        self.postprocess_logits(logits)
        smallest = int(vocab_sizes.min())
        if smallest < logits.shape[1]:
            tokens = torch.arange(smallest, logits.shape[1], device=logits.device)
            logits[:, smallest:].masked_fill_(tokens >= self._device.upload(vocab_sizes)[:, None], -torch.inf)
        return logits

    def postprocess_logits(self, logits: Tensor) -> Tensor:
        """Applies the head's bias, the logit scale and the soft cap, in place."""
        model_config = self._model.config
        if (bias := self._model.head_bias) is not None:
            logits[:, : len(bias)] += bias
        if model_config.logit_scale != 1:
            logits *= model_config.logit_scale
        if cap := model_config.final_logit_softcapping:
            logits.div_(cap).tanh_().mul_(cap)
        return logits
