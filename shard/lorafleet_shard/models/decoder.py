"""The one decoder: a shard's fused weights, and the order in which a back end's kernels run over them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from lorafleet_shard.config.model import FUSED, PROJECTIONS, ModelConfig
from lorafleet_shard.kernels import Attention, Kernels, Linear, LinearMethod, Norm, Projected, Tail
from lorafleet_shard.models.checkpoint import EMBEDDING, HEAD, Checkpoint
from lorafleet_shard.platform.collectives import Collectives


@dataclass(frozen=True)
class Layer:
    attention: Attention
    attention_norm: Norm
    mlp_norm: Norm
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear
    out_norm: Norm | None
    down_norm: Norm | None


class Decoder:
    def __init__(self, model: ModelConfig, weights: Checkpoint, multiplier: LinearMethod, peers: Collectives) -> None:
        self.model = model
        self.peers = peers
        self._weights = weights
        self.embedding = weights.tensor(EMBEDDING, model.share.vocab)
        self.head = multiplier(self.embedding if model.tied else weights.tensor(HEAD, model.share.vocab), None)
        self.head_bias: Tensor | None = None
        self.norm = self._read_norm("model.norm", model.norm_site(model.layers, 0))
        progress = tqdm(range(model.layers), "Loading weights", unit="layer", mininterval=0.5, disable=model.shard > 0)
        self.layers = [self._read_layer(index, multiplier) for index in progress]

    def forward(self, residual: Tensor, kernels: Kernels, tail: Tail | None = None) -> Tensor:
        """From embeddings, which it overwrites, to hidden states. It never waits for the device."""
        branch = None
        for layer in self.layers:
            x = kernels.add_norm(residual, branch, layer.attention_norm)
            x = kernels.attend(kernels.linear(x, layer.qkv), layer.attention)
            if tail and layer is self.layers[-1]:  # of the other tokens, only the keys and values were needed
                tokens, kernels = tail
                x = x.index_select(0, tokens)
                residual = residual.index_select(0, tokens)
            branch = self._whole(kernels.linear(x, layer.out), kernels, layer.out_norm)
            x = kernels.gated(kernels.add_norm(residual, branch, layer.mlp_norm), layer.gate_up)
            branch = self._whole(kernels.linear(x, layer.down), kernels, layer.down_norm)
        return kernels.add_norm(residual, branch, self.norm)

    def _whole(self, branch: Projected, kernels: Kernels, norm: Norm | None) -> Projected:
        """Each shard has one term of the branch, its adapters' included."""
        y, delta = branch
        if self.peers.shards > 1:
            y, delta = branch = Projected(self.peers.all_reduce(y if delta is None else y.add_(delta)))
        return Projected(kernels.add_norm(y, None if delta is None else Projected(delta), norm)) if norm else branch

    def _read_layer(self, index: int, multiplier: LinearMethod) -> Layer:
        model = self.model
        weights = self._weights
        at = f"model.layers.{index}"

        def linear(parts: range) -> Linear:
            cuts = [model.cut(index, part) for part in parts]
            bias = None
            if parts in model.biased and model.adds_bias(parts):
                bias = torch.cat([weights.tensor(f"{cut.module}.bias", cut.rows) for cut in cuts])
            outputs = tuple(len(cut.rows) for cut in cuts)
            return Linear(weights.product(cuts, bias, multiplier), index * len(PROJECTIONS) + parts.start, outputs)

        qkv, out, gate_up, down = map(linear, FUSED)
        norms = {n: self._read_norm(f"{at}.{name}", model.norm_site(index, n)) for n, name in model.layer_norms.items()}
        qk_norm = None
        if model.qk_norm:
            both = torch.stack([weights.tensor(f"{at}.self_attn.{x}_norm.weight") for x in "qk"])
            qk_norm = Norm(both + model.norm_offset, model.norm_site(index, 2))
        scale = model.attention_scale or model.head_size**-0.5
        attention = Attention(index, model.windows[index], scale, model.attention_cap, qk_norm)
        return Layer(attention, norms[0], norms[1], qkv, out, gate_up, down, norms.get(3), norms.get(4))

    def _read_norm(self, module: str, site: int) -> Norm:
        return Norm(self._weights.tensor(f"{module}.weight") + self.model.norm_offset, site)
