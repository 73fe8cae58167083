"""Several adapters as one: the weighted sum of their deltas, or one of LoRAX's merges of A and B."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lorafleet_proto import MAX_RANK
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.loader.peft_reader import PeftAdapter
from lorafleet_shard.lora.weights import LoRALayerWeights, LoRAWeights


def blend(recipe: pb.Blend, parts: Sequence[PeftAdapter], vocab: int, seed: int) -> LoRAWeights:
    for name, part in zip(recipe.names, parts, strict=True):
        if (
            part.lora_weights.affines
            or part.lora_weights.embed_and_head
            or part.invocation
            or part.lora_weights.vocab_size != vocab
        ):
            raise AdapterError(f"{name!r} is more than LoRA on the projections, and only that can be blended")
    result = LoRAWeights(vocab)
    generator = torch.Generator().manual_seed(seed)
    for module in sorted({module for part in parts for module in part.lora_weights.loras}):
        own = [
            (w, p.lora_weights.loras[module].widened())
            for w, p in zip(recipe.weights, parts, strict=True)
            if module in p.lora_weights.loras
        ]
        ranks = [len(update.lora_a) for _, update in own]
        if recipe.strategy == "sum":
            if sum(ranks) > MAX_RANK:
                raise AdapterError(f"the ranks add up to {sum(ranks)}, over the limit of {MAX_RANK}")
            a = torch.cat([u.lora_a for _, u in own])
            b = torch.cat([weight * u.scaling * u.lora_b for weight, u in own], 1)
            result.loras[module] = LoRALayerWeights(a, b, 1)
        elif len(set(ranks)) > 1:
            raise AdapterError(f"merged_adapters needs equal ranks, not {ranks}; `blend` takes any")
        else:
            weights = torch.tensor([weight for weight, _ in own])[:, None, None]
            a, b = (
                _merge(torch.stack(half), weights, recipe, generator)
                for half in zip(*((u.lora_a, u.lora_b) for _, u in own), strict=True)
            )
            result.loras[module] = LoRALayerWeights(a, b, parts[0].default_scaling(ranks[0]))
    return result


def _merge(tensors: Tensor, weights: Tensor, recipe: pb.Blend, generator: torch.Generator) -> Tensor:
    """As LoRAX computes it, so that those who move get the answers they had: DARE is not rescaled."""
    if recipe.strategy == "ties" and recipe.density < 1:
        flat = tensors.flatten(1)
        kept = flat.abs().topk(math.floor(recipe.density * flat.shape[1])).indices
        tensors = torch.zeros_like(flat).scatter_(1, kept, flat.gather(1, kept)).view_as(tensors)
    elif recipe.strategy.startswith("dare") and recipe.density < 1:
        tensors = tensors * (torch.rand(tensors.shape, generator=generator) < recipe.density)
    if not recipe.strategy.endswith("ties"):
        return (weights * tensors).sum(0)
    votes = (tensors.sign() if recipe.sign_by_frequency else tensors).sum(0)
    agrees = tensors.sign() == torch.where(votes >= 0, 1, -1)
    return (weights * tensors * agrees).sum(0) / agrees.sum(0).clamp(min=1)
