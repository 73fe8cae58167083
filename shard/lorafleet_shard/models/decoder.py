"""The one decoder: fused weights, and the order in which a back end's kernels run over them."""

from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import tqdm

from lorafleet_shard.kernels import Kernels, Layer, Linear, Norm, Product, Tail
from lorafleet_shard.models.checkpoint import EMBEDDING, HEAD, Reader
from lorafleet_shard.models.description import FUSED, PROJECTIONS, Description

Multiplier = Callable[[Tensor, Tensor | None], Product]


class Decoder:
    def __init__(self, model: Description, read: Reader, multiplier: Multiplier) -> None:
        """`multiplier` turns a weight and a bias into their product, in the back end's best layout."""
        self.model = model
        self.embedding = read(EMBEDDING)
        self.head = multiplier(self.embedding if model.tied else read(HEAD), None)
        self.norm = Norm(read("model.norm.weight"), model.norm_site(model.layers, 0))
        progress = tqdm(range(model.layers), "Loading weights", unit="layer", mininterval=0.5)
        self.layers = [self._read_layer(index, read, multiplier) for index in progress]

    def forward(self, residual: Tensor, kernels: Kernels, tail: Tail | None = None) -> Tensor:
        """From embeddings, which it overwrites, to hidden states. It never waits for the device."""
        branch = None
        for layer in self.layers:
            x = kernels.add_norm(residual, branch, layer.attention_norm)
            x = kernels.attend(kernels.linear(x, layer.qkv), layer)
            if tail and layer is self.layers[-1]:  # of the other tokens, only the keys and values were needed
                tokens, kernels = tail
                x, residual = x.index_select(0, tokens), residual.index_select(0, tokens)
            x = kernels.add_norm(residual, kernels.linear(x, layer.out), layer.mlp_norm)
            branch = kernels.linear(kernels.gated(x, layer.gate_up), layer.down)
        return kernels.add_norm(residual, branch, self.norm)

    def _read_layer(self, index: int, read: Reader, multiplier: Multiplier) -> Layer:
        model, at = self.model, f"model.layers.{index}"

        def linear(parts: range) -> Linear:
            def joined(kind: str) -> Tensor:
                return torch.cat([read(f"{at}.{PROJECTIONS[part]}.{kind}") for part in parts])

            product = multiplier(joined("weight"), joined("bias") if parts in model.biased else None)
            outputs = tuple(model.shapes[part][1] for part in parts)
            return Linear(product, index * len(PROJECTIONS) + parts.start, outputs)

        qkv, out, gate_up, down = map(linear, FUSED)
        first = Norm(read(f"{at}.input_layernorm.weight"), model.norm_site(index, 0))
        second = Norm(read(f"{at}.post_attention_layernorm.weight"), model.norm_site(index, 1))
        qk_norm = None
        if model.qk_norm:
            qk_norm = Norm(
                torch.stack([read(f"{at}.self_attn.{x}_norm.weight") for x in "qk"]), model.norm_site(index, 2)
            )
        return Layer(index, model.windows[index], first, second, qk_norm, qkv, out, gate_up, down)
