"""Checks the kernels that apply adapters to the embedding and the head. See `LoRAWeights.embed_and_head`."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_proto import BASE_SLOT
from lorafleet_shard.lora.weights import LoRAWeights
from lorafleet_shard.models.interface import Model
from lorafleet_shard.runner.model_runner import ModelRunner
from lorafleet_shard.warmup.self_check import synthetic
from lorafleet_shard.warmup.self_check.tolerance import LEAST_TOLERANCE, require_within, token_errors

TOKENS = 18  # more than a span. The first is the base's
REPLACED_ROWS = 70  # more than a tile


def check_embed_and_head(runner: ModelRunner, model: Model, seed: int) -> None:
    """Nothing is checked if the pool is too small for a LoRA on both tables."""
    workspace = runner.workspace
    model_config = model.config
    device = workspace.device
    generator = torch.Generator().manual_seed(seed)
    # Only the first shard gets logits, and it can work out the base's for its own part of the vocabulary.
    columns = len(model_config.all_shards[0].vocab_range)
    replaced = torch.randperm(columns, generator=generator)[:REPLACED_ROWS].sort().values
    tokens = torch.randint(model_config.vocab_size, (TOKENS,), generator=generator)
    tokens[1::2] = replaced[torch.randint(len(replaced), (TOKENS // 2,), generator=generator)]
    tokens = tokens.to(device.torch_device)
    hidden = torch.randn(TOKENS, model_config.hidden_size, generator=generator).to(device.torch_device, device.dtype)
    lora_slots = np.full(TOKENS, synthetic.SLOT)
    lora_slots[0] = BASE_SLOT

    base = runner.embed_and_head.embed(tokens, np.full(TOKENS, BASE_SLOT)).float() / model_config.embedding_scale
    embedding = _random_changes(
        model_config.vocab_size, model_config.hidden_size, replaced, float(base.std()), generator
    )
    embedding["gain"] = synthetic.GAIN * torch.randn(model_config.hidden_size, 1, generator=generator)
    head = _random_changes(
        model_config.vocab_size, model_config.hidden_size, replaced, 1 / math.sqrt(model_config.hidden_size), generator
    )
    head["gain"], head["shift"] = synthetic.GAIN * torch.randn(2, model_config.vocab_size, 1, generator=generator)
    changes = {f"embed_tokens.{name}": tensor for name, tensor in embedding.items()}
    changes |= {f"lm_head.{name}": tensor for name, tensor in head.items()}
    if not synthetic.install(LoRAWeights(model_config.vocab_size, embed_and_head=changes), workspace):
        return

    def compare(found: Tensor, expected: Tensor, what: str) -> None:
        error = float(token_errors(found, expected).max())
        require_within(error, LEAST_TOLERANCE[device.dtype], f"with an adapter on the tables, {what}", device)

    expected = torch.cat([base[:1], _reference_embeddings(base[1:], tokens[1:], embedding)])
    compare(runner.embed_and_head.embed(tokens, lora_slots), expected * model_config.embedding_scale, "the embeddings")
    if (logits := runner.embed_and_head.logits(hidden, lora_slots)) is not None:
        base = F.pad(model.lm_head(hidden).float(), (0, model_config.vocab_size - columns))
        expected = runner.embed_and_head.postprocess_logits(
            torch.cat([base[:1], _reference_logits(base[1:], hidden[1:].float(), head)])
        )
        compare(logits[:, :columns], expected[:, :columns], "the logits")
        compare(logits[:, replaced.tolist()], expected[:, replaced.tolist()], "the logits of its own rows")


def _random_changes(
    vocab: int, hidden: int, ids: Tensor, spread: float, generator: torch.Generator
) -> dict[str, Tensor]:
    """Replaced rows and a LoRA, whose elements each have `spread` as their standard deviation."""
    return {
        "ids": ids.int(),
        "rows": spread * torch.randn(len(ids), hidden, generator=generator),
        "tall": torch.randn(vocab, synthetic.RANK, generator=generator) / math.sqrt(synthetic.RANK),
        "wide": spread * torch.randn(synthetic.RANK, hidden, generator=generator),
    }


def _reference_embeddings(base: Tensor, tokens: Tensor, changes: dict[str, Tensor]) -> Tensor:
    changes = {name: tensor.to(base.device) for name, tensor in changes.items()}
    lines, rows = torch.where(tokens[:, None] == changes["ids"])
    x = base.index_copy(0, lines, changes["rows"][rows])
    return (x + changes["tall"][tokens] @ changes["wide"]) * (1 + changes["gain"].T)


def _reference_logits(base: Tensor, hidden: Tensor, changes: dict[str, Tensor]) -> Tensor:
    changes = {name: tensor.to(base.device) for name, tensor in changes.items()}
    logits = base.index_copy(1, changes["ids"].long(), hidden @ changes["rows"].T)
    return (logits + hidden @ changes["wide"].T @ changes["tall"].T) * (1 + changes["gain"].T) + changes["shift"].T
