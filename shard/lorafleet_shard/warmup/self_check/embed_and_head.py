"""Checks the kernels that apply adapters to the embedding and the head. See `LoRAWeights.ends`."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_proto import BASE_SLOT
from lorafleet_shard.lora.weights import LoRAWeights
from lorafleet_shard.models.interface import Network
from lorafleet_shard.runner.model_runner import ModelRunner
from lorafleet_shard.warmup.self_check import synthetic
from lorafleet_shard.warmup.self_check.tolerance import LEAST_TOLERANCE, require_within, token_errors

TOKENS = 18  # more than a span. The first is the base's
REPLACED_ROWS = 70  # more than a tile


def check_ends(runner: ModelRunner, network: Network, seed: int) -> None:
    """Nothing is checked if the pool is too small for a LoRA on both tables."""
    memory = runner.memory
    model = network.model
    device = memory.device
    generator = torch.Generator().manual_seed(seed)
    # Only the first shard gets logits, and it can work out the base's for its own part of the vocabulary.
    columns = len(model.group[0].share.vocab)
    replaced = torch.randperm(columns, generator=generator)[:REPLACED_ROWS].sort().values
    tokens = torch.randint(model.vocab, (TOKENS,), generator=generator)
    tokens[1::2] = replaced[torch.randint(len(replaced), (TOKENS // 2,), generator=generator)]
    tokens = tokens.to(device.where)
    hidden = torch.randn(TOKENS, model.hidden, generator=generator).to(device.where, device.dtype)
    slots = np.full(TOKENS, synthetic.SLOT)
    slots[0] = BASE_SLOT

    base = runner.ends.embed(tokens, np.full(TOKENS, BASE_SLOT)).float() / model.embedding_scale
    embedding = _random_end(model.vocab, model.hidden, replaced, float(base.std()), generator)
    embedding["gain"] = synthetic.GAIN * torch.randn(model.hidden, 1, generator=generator)
    head = _random_end(model.vocab, model.hidden, replaced, 1 / math.sqrt(model.hidden), generator)
    head["gain"], head["shift"] = synthetic.GAIN * torch.randn(2, model.vocab, 1, generator=generator)
    ends = {f"embed_tokens.{name}": tensor for name, tensor in embedding.items()}
    ends |= {f"lm_head.{name}": tensor for name, tensor in head.items()}
    if not synthetic.install(LoRAWeights(model.vocab, ends=ends), memory):
        return

    def compare(found: Tensor, expected: Tensor, what: str) -> None:
        error = float(token_errors(found, expected).max())
        require_within(error, LEAST_TOLERANCE[device.dtype], f"with an adapter on the tables, {what}", device)

    expected = torch.cat([base[:1], _plain_embeddings(base[1:], tokens[1:], embedding)])
    compare(runner.ends.embed(tokens, slots), expected * model.embedding_scale, "the embeddings")
    if (logits := runner.ends.logits(hidden, slots)) is not None:
        base = F.pad(network.head(hidden).float(), (0, model.vocab - columns))
        expected = runner.ends.finish(torch.cat([base[:1], _plain_logits(base[1:], hidden[1:].float(), head)]))
        compare(logits[:, :columns], expected[:, :columns], "the logits")
        compare(logits[:, replaced.tolist()], expected[:, replaced.tolist()], "the logits of its own rows")


def _random_end(vocab: int, hidden: int, ids: Tensor, spread: float, generator: torch.Generator) -> dict[str, Tensor]:
    """Replaced rows and a LoRA, whose elements each have `spread` as their standard deviation."""
    return {
        "ids": ids.int(),
        "rows": spread * torch.randn(len(ids), hidden, generator=generator),
        "tall": torch.randn(vocab, synthetic.RANK, generator=generator) / math.sqrt(synthetic.RANK),
        "wide": spread * torch.randn(synthetic.RANK, hidden, generator=generator),
    }


def _plain_embeddings(base: Tensor, tokens: Tensor, end: dict[str, Tensor]) -> Tensor:
    end = {name: tensor.to(base.device) for name, tensor in end.items()}
    lines, rows = torch.where(tokens[:, None] == end["ids"])
    x = base.index_copy(0, lines, end["rows"][rows])
    return (x + end["tall"][tokens] @ end["wide"]) * (1 + end["gain"].T)


def _plain_logits(base: Tensor, hidden: Tensor, end: dict[str, Tensor]) -> Tensor:
    end = {name: tensor.to(base.device) for name, tensor in end.items()}
    logits = base.index_copy(1, end["ids"].long(), hidden @ end["rows"].T)
    return (logits + hidden @ end["wide"].T @ end["tall"].T) * (1 + end["gain"].T) + end["shift"].T
