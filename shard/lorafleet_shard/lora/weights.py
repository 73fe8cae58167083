"""An adapter as the few things that kernels know, and a shard's part of it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorafleet_shard.config.model import QKV, ModelConfig


@dataclass(frozen=True)
class LoRALayerWeights:
    lora_a: Tensor  # (rank, inputs)
    lora_b: Tensor  # (outputs, rank)
    scaling: float

    def widened(self) -> "LoRALayerWeights":
        """The matrices are as saved, which packing copies fastest. Arithmetic on them needs float32."""
        return LoRALayerWeights(self.lora_a.float(), self.lora_b.float(), self.scaling)


@dataclass
class LoRAWeights:
    """`loras` adds scale * B A x to projections, by module number.

    `affines` holds (gain, shift) by site number. A linear layer's output y becomes y * (1 + gain) + shift, and a
    norm's weight w becomes w + gain. The gain is stored as a difference so that half precision keeps its digits.

    `embed_and_head` changes the embedding and the head, under names such as "lm_head.ids". In this order: the rows
    `ids`, which rise, are replaced by `rows`; `tall` (vocabulary, rank) times `wide` (rank, hidden) is added; and
    `gain` and `shift` act as in an affine.
    """

    vocab: int
    loras: dict[int, LoRALayerWeights] = field(default_factory=dict)
    affines: dict[int, Tensor] = field(default_factory=dict)
    embed_and_head: dict[str, Tensor] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        wide = [tensor for name, tensor in self.embed_and_head.items() if name.endswith("wide")]
        return max(map(len, [*(update.lora_a for update in self.loras.values()), *wide]), default=0)

    def for_shard(self, model_config: ModelConfig) -> "LoRAWeights":
        """Cut like the base: B where outputs are shared out, and A where inputs are. The ends stay whole."""
        if model_config.shards == 1:
            return self
        own = LoRAWeights(self.vocab, affines=dict(self.affines), embed_and_head=self.embed_and_head)
        for module, update in self.loras.items():
            inputs, outputs = model_config.spans[module % len(model_config.projections)]
            a = update.lora_a[:, inputs.start : inputs.stop]
            b = update.lora_b[outputs.start : outputs.stop]
            own.loras[module] = LoRALayerWeights(a, b, update.scaling)
        for layer in range(model_config.layers):
            linear = {layer * len(model_config.projections) + parts.start: parts for parts in model_config.fused}
            for affine_id, parts in (linear | {model_config.norm_affine_id(layer, 2): QKV}).items():
                if affine_id in self.affines:
                    own.affines[affine_id] = _shard_affine(self.affines[affine_id], model_config, parts)
        return own


def _shard_affine(pair: Tensor, model_config: ModelConfig, parts: range) -> Tensor:
    pieces = pair.split([model_config.whole.shapes[part][1] for part in parts], 1)
    outputs = [model_config.spans[part][1] for part in parts]
    own = torch.cat([piece[:, span.start : span.stop] for piece, span in zip(pieces, outputs, strict=True)], 1)
    if not model_config.adds_bias(parts):
        own[1] = 0
    return own
