"""Checks the kernels that apply adapters to the embedding and the head. See `LoRAWeights.embed_and_head`."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_proto import BASE_SLOT
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.lora.weights import LoRAWeights
from lorafleet_shard.models.interface import Model
from lorafleet_shard.runner.model_runner import ModelRunner
from lorafleet_shard.warmup.self_check import synthetic
from lorafleet_shard.warmup.self_check.tolerance import MIN_TOLERANCE, require_within, token_errors

TOKENS = 18  # the first is the base model's, and the adapter's 17 are more than one span
REPLACED_ROWS = 70  # more than one tile of `head_replace`


def check_embed_and_head(runner: ModelRunner, model: Model, seed: int) -> None:
    """Uses one adapter with every kind of change to both tables. Nothing is checked if the pool is too small for it."""
    workspace = runner.workspace
    model_config = model.config
    vocab_size = model_config.vocab_size
    hidden_size = model_config.hidden_size
    device = workspace.device
    generator = torch.Generator().manual_seed(seed)

    # Only the first shard gets logits, and it can work out the base model's only for its own part of the vocabulary.
    checked_vocab = len(model_config.all_shards[0].vocab_range)
    replaced_ids = torch.randperm(checked_vocab, generator=generator)[:REPLACED_ROWS].sort().values
    tokens = torch.randint(vocab_size, (TOKENS,), generator=generator)
    # Every other token is one whose row the adapter replaces.
    tokens[1::2] = replaced_ids[torch.randint(len(replaced_ids), (TOKENS // 2,), generator=generator)]
    tokens = tokens.to(device.torch_device)
    hidden = torch.randn(TOKENS, hidden_size, generator=generator).to(device.torch_device, device.dtype)
    lora_slots = np.full(TOKENS, synthetic.SLOT)
    lora_slots[0] = BASE_SLOT

    base_embeddings = runner.embed_and_head.embed(tokens, np.full(TOKENS, BASE_SLOT)).float()
    base_embeddings = base_embeddings / model_config.embedding_scale  # an adapter's changes come before the scale
    embedding_changes = _random_changes(model_config, replaced_ids, float(base_embeddings.std()), generator)
    embedding_changes["gain"] = synthetic.GAIN_STD * torch.randn(hidden_size, 1, generator=generator)
    head_changes = _random_changes(model_config, replaced_ids, 1 / math.sqrt(hidden_size), generator)
    head_affine = synthetic.GAIN_STD * torch.randn(2, vocab_size, 1, generator=generator)
    head_changes["gain"], head_changes["shift"] = head_affine
    changes = {f"embed_tokens.{name}": tensor for name, tensor in embedding_changes.items()}
    changes |= {f"lm_head.{name}": tensor for name, tensor in head_changes.items()}
    if not synthetic.install(LoRAWeights(vocab_size, embed_and_head=changes), workspace):
        return

    def compare(found: Tensor, expected: Tensor, what: str) -> None:
        error = float(token_errors(found, expected).max())
        require_within(error, MIN_TOLERANCE[device.dtype], f"with an adapter on the tables, {what}", device)

    adapted_embeddings = _reference_embeddings(base_embeddings[1:], tokens[1:], embedding_changes)
    expected = torch.cat([base_embeddings[:1], adapted_embeddings]) * model_config.embedding_scale
    compare(runner.embed_and_head.embed(tokens, lora_slots), expected, "the embeddings")

    logits = runner.embed_and_head.logits(hidden, lora_slots)
    if logits is None:  # this is not the first shard
        return
    base_logits = F.pad(model.lm_head(hidden).float(), (0, vocab_size - checked_vocab))
    adapted_logits = _reference_logits(base_logits[1:], hidden[1:].float(), head_changes)
    expected = runner.embed_and_head.postprocess_logits(torch.cat([base_logits[:1], adapted_logits]))
    compare(logits[:, :checked_vocab], expected[:, :checked_vocab], "the logits")
    # The replaced rows are so few that an error in them would be lost in the norm of a whole vocabulary.
    compare(logits[:, replaced_ids.tolist()], expected[:, replaced_ids.tolist()], "the logits of its own rows")


def _random_changes(
    model_config: ModelConfig, ids: Tensor, std: float, generator: torch.Generator
) -> dict[str, Tensor]:
    """New rows for these token ids, and a LoRA. The rows and tall @ wide have `std` as their standard deviation."""
    rank = synthetic.RANK
    return {
        "ids": ids.int(),
        "rows": std * torch.randn(len(ids), model_config.hidden_size, generator=generator),
        "tall": torch.randn(model_config.vocab_size, rank, generator=generator) / math.sqrt(rank),
        "wide": std * torch.randn(rank, model_config.hidden_size, generator=generator),
    }


def _reference_embeddings(base: Tensor, tokens: Tensor, changes: dict[str, Tensor]) -> Tensor:
    """From the base model's (tokens, hidden_size) embeddings to the adapter's."""
    changes = {name: tensor.to(base.device) for name, tensor in changes.items()}
    token_indexes, row_indexes = torch.where(tokens[:, None] == changes["ids"])
    x = base.index_copy(0, token_indexes, changes["rows"][row_indexes])
    x = x + changes["tall"][tokens] @ changes["wide"]
    return x * (1 + changes["gain"].T)


def _reference_logits(base: Tensor, hidden: Tensor, changes: dict[str, Tensor]) -> Tensor:
    """From the base model's (tokens, vocabulary) logits for `hidden` to the adapter's."""
    changes = {name: tensor.to(base.device) for name, tensor in changes.items()}
    logits = base.index_copy(1, changes["ids"].long(), hidden @ changes["rows"].T)
    logits = logits + hidden @ changes["wide"].T @ changes["tall"].T
    return logits * (1 + changes["gain"].T) + changes["shift"].T
