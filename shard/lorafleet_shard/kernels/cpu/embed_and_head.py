"""Adapters' changes to the embedding and the head in plain PyTorch, adapter by adapter, for a pool on the CPU."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.lora.pool import LoRAPool
from lorafleet_shard.segments import Ints, find_runs


class TorchEmbedAndHead:
    """The `EmbedAndHeadKernels` for a CPU."""

    def __init__(self, pool: LoRAPool) -> None:
        self._pool = pool

    def adapt_embeddings(self, x: Tensor, tokens: Tensor, lora_slots: Ints) -> None:
        pool = self._pool
        for slot, span in self._spans(lora_slots):
            tensors = pool.headers[slot].embed_and_head
            own = x[span]
            ids = tokens[span]
            if "embed_tokens.ids" in tensors:
                replaced = self._ids(slot, "embed_tokens.ids")
                at = torch.searchsorted(replaced, ids).clamp_(max=len(replaced) - 1)
                own.copy_(
                    torch.where((replaced[at] == ids)[:, None], pool.gather_rows(slot, "embed_tokens.rows", at), own)
                )
            if "embed_tokens.tall" in tensors:
                own.addmm_(pool.gather_rows(slot, "embed_tokens.tall", ids), pool.read_rows(slot, "embed_tokens.wide"))
            if "embed_tokens.gain" in tensors:
                own += own * pool.read_rows(slot, "embed_tokens.gain").T

    def adapt_logits(self, logits: Tensor, hidden: Tensor, lora_slots: Ints) -> None:
        pool = self._pool
        for slot, span in self._spans(lora_slots):
            tensors = pool.headers[slot].embed_and_head
            own = logits[span, : pool.vocab_sizes[slot]]
            x = hidden[span]
            if "lm_head.ids" in tensors:
                ids = self._ids(slot, "lm_head.ids")
                for part, rows in pool.row_views(slot, "lm_head.rows"):
                    own.index_copy_(1, ids[part], F.linear(x, rows))
            if "lm_head.tall" in tensors:
                low = F.linear(x, pool.read_rows(slot, "lm_head.wide"))
                for part, rows in pool.row_views(slot, "lm_head.tall"):
                    own[:, part] += F.linear(low, rows)
            if "lm_head.gain" in tensors:
                own.addcmul_(own, pool.read_rows(slot, "lm_head.gain").T)
            if "lm_head.shift" in tensors:
                own += pool.read_rows(slot, "lm_head.shift").T

    def _spans(self, lora_slots: Ints) -> Iterator[tuple[int, slice]]:
        for first, count in zip(*find_runs(lora_slots), strict=True):
            if self._pool.has_embed_and_head[lora_slots[first]]:
                yield lora_slots[first], slice(first, first + count)

    def _ids(self, slot: int, name: str) -> Tensor:
        return self._pool.read_rows(slot, name).flatten().clone().view(torch.int32).long()
