"""Adapters' changes to the embedding and the LM head in plain PyTorch, adapter by adapter, for a pool on the CPU.

`LoRAWeights.embed_and_head` describes the tensors that an adapter may hold, and the order in which they apply.
"""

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
        for slot, span in self._find_spans(lora_slots):
            tensors = pool.headers[slot].embed_and_head
            embeddings = x[span]
            token_ids = tokens[span]
            if "embed_tokens.ids" in tensors:
                replaced_ids = self._read_ids(slot, "embed_tokens.ids")
                indexes = torch.searchsorted(replaced_ids, token_ids).clamp_(max=len(replaced_ids) - 1)
                is_replaced = replaced_ids[indexes] == token_ids
                new_rows = pool.gather_rows(slot, "embed_tokens.rows", indexes)
                embeddings.copy_(torch.where(is_replaced[:, None], new_rows, embeddings))
            if "embed_tokens.tall" in tensors:
                low_rank = pool.gather_rows(slot, "embed_tokens.tall", token_ids)  # (tokens, rank): shrink is a look-up
                embeddings.addmm_(low_rank, pool.read_rows(slot, "embed_tokens.wide"))
            if "embed_tokens.gain" in tensors:
                embeddings += embeddings * pool.read_rows(slot, "embed_tokens.gain").T

    def adapt_logits(self, logits: Tensor, hidden: Tensor, lora_slots: Ints) -> None:
        """`rows` and `tall` may have a row for every token id, so they are read where they lie, part by part."""
        pool = self._pool
        for slot, span in self._find_spans(lora_slots):
            tensors = pool.headers[slot].embed_and_head
            span_logits = logits[span, : pool.vocab_sizes[slot]]
            x = hidden[span]
            if "lm_head.ids" in tensors:
                replaced_ids = self._read_ids(slot, "lm_head.ids")
                for part, rows in pool.row_views(slot, "lm_head.rows"):
                    span_logits.index_copy_(1, replaced_ids[part], F.linear(x, rows))
            if "lm_head.tall" in tensors:
                low_rank = F.linear(x, pool.read_rows(slot, "lm_head.wide"))  # (tokens, rank)
                for part, rows in pool.row_views(slot, "lm_head.tall"):
                    span_logits[:, part] += F.linear(low_rank, rows)
            if "lm_head.gain" in tensors:
                span_logits.addcmul_(span_logits, pool.read_rows(slot, "lm_head.gain").T)
            if "lm_head.shift" in tensors:
                span_logits += pool.read_rows(slot, "lm_head.shift").T

    def _find_spans(self, lora_slots: Ints) -> Iterator[tuple[int, slice]]:
        """The LoRA slot and the tokens of each run whose adapter changes the embedding or the head."""
        for first, count in zip(*find_runs(lora_slots), strict=True):
            if self._pool.has_embed_and_head[lora_slots[first]]:
                yield lora_slots[first], slice(first, first + count)

    def _read_ids(self, slot: int, name: str) -> Tensor:
        """The ids of the replaced rows. The pool has the model's dtype, and each id lies in it as an int32's bits."""
        return self._pool.read_rows(slot, name).flatten().clone().view(torch.int32).long()
