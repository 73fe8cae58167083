"""An adapter as the few things that kernels know, and a shard's part of it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorafleet_shard.config.model import QKV, ModelConfig


@dataclass(frozen=True)
class Update:
    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    scale: float

    def widened(self) -> "Update":
        """The matrices are as saved, which packing copies fastest. Arithmetic on them needs float32."""
        return Update(self.a.float(), self.b.float(), self.scale)


@dataclass
class LoRAWeights:
    """`updates` adds scale * B A x to projections, by module number.

    `sites` holds (gain, shift) by site number. A linear layer's output y becomes y * (1 + gain) + shift, and a
    norm's weight w becomes w + gain. The gain is stored as a difference so that half precision keeps its digits.

    `ends` changes the two tables, under names such as "lm_head.ids". In this order: the rows `ids` are replaced by
    `rows`; `tall` (vocabulary, rank) times `wide` (rank, hidden) is added; `gain` and `shift` act as at a site.
    The ids are in rising order.
    """

    vocab: int
    updates: dict[int, Update] = field(default_factory=dict)
    sites: dict[int, Tensor] = field(default_factory=dict)
    ends: dict[str, Tensor] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        wide = [tensor for name, tensor in self.ends.items() if name.endswith("wide")]
        return max(map(len, [*(update.a for update in self.updates.values()), *wide]), default=0)

    def for_shard(self, model: ModelConfig) -> "LoRAWeights":
        """Cut like the base: B where outputs are shared out, and A where inputs are. The ends stay whole."""
        if model.shards == 1:
            return self
        own = LoRAWeights(self.vocab, sites=dict(self.sites), ends=self.ends)
        for module, update in self.updates.items():
            inputs, outputs = model.spans[module % len(model.projections)]
            a = update.a[:, inputs.start : inputs.stop]
            b = update.b[outputs.start : outputs.stop]
            own.updates[module] = Update(a, b, update.scale)
        for layer in range(model.layers):
            linear = {layer * len(model.projections) + parts.start: parts for parts in model.fused}
            for site, parts in (linear | {model.norm_site(layer, 2): QKV}).items():
                if site in self.sites:
                    own.sites[site] = _cut_site(self.sites[site], model, parts)
        return own


def _cut_site(pair: Tensor, model: ModelConfig, parts: range) -> Tensor:
    pieces = pair.split([model.whole.shapes[part][1] for part in parts], 1)
    outputs = [model.spans[part][1] for part in parts]
    own = torch.cat([piece[:, span.start : span.stop] for piece, span in zip(pieces, outputs, strict=True)], 1)
    if not model.adds_bias(parts):
        own[1] = 0
    return own
