"""A model in its own Transformers class, with this engine's linear layers and attention plugged in.

The class sees a step as one long sequence, with each token's own position. Only attention mixes tokens, and that is
ours. In a group, each shard computes some outputs of every linear layer, some heads and some experts, and the results
are put together at once. That takes more collectives than the fused decoder needs, but no knowledge of the class.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from lorafleet_shard.config.model import HEAD, ModelConfig
from lorafleet_shard.config.tensor_parallel import divide
from lorafleet_shard.errors import ModelError
from lorafleet_shard.kernels import Attention, Kernels, Linear, LinearMethod, Projected, Tail
from lorafleet_shard.platform.collectives import Collectives

NAME = "lorafleet"


@dataclass
class Pass:
    hosted: "TransformersModel"
    kernels: Kernels
    layers: Iterator[int]  # those whose attention is still to come


class Window(NamedTuple):
    """Takes a mask's place. Every class says there which layers slide; not all tell their attention function."""

    size: int


RUNNING: ContextVar[Pass | None] = ContextVar("running", default=None)


class TransformersModel:
    def __init__(self, model: ModelConfig, network: Any, multiplier: LinearMethod, peers: Collectives) -> None:
        """`network` holds only this shard's parts of the weights."""
        assert model.survey
        self.model = model
        self.peers = peers
        self.network = network
        self._group = model.group
        head = network.get_output_embeddings()
        self.embedding: Tensor = network.get_input_embeddings().weight.data
        self.head = multiplier(head.weight.data, None)
        self.head_bias: Tensor | None = None if head.bias is None else head.bias.data
        network.set_submodule(model.path(HEAD), nn.Identity())  # lets go of the weight, which may have been packed
        for module in range(model.modules):
            layer, part = divmod(module, len(model.projections))
            if f"{(path := model.cut(layer, part).module)}.weight" in model.survey.tensors:  # layers may differ
                own = network.get_submodule(path)
                weight = own.weight.data.T.contiguous() if model.survey.transposed else own.weight.data
                product = multiplier(weight, None if own.bias is None else own.bias.data)
                widths = [shard.shapes[part][1] for shard in self._group]
                network.set_submodule(path, Plug(Linear(product, module, (len(weight),)), peers, widths))
        for path, count in model.survey.experts.items() if model.shards > 1 else ():
            own = SomeExperts(network.get_submodule(path), divide(range(count), model.shards)[model.shard], peers)
            network.set_submodule(path, own)
        network.set_attn_implementation(NAME)

    @torch.no_grad()
    def forward(self, residual: Tensor, kernels: Kernels, tail: Tail | None = None) -> Tensor:
        running = Pass(self, kernels, iter(range(self.model.layers)))
        token = RUNNING.set(running)
        try:
            inputs = {"inputs_embeds": residual[None], "position_ids": kernels.positions()[None].long()}
            hidden: Tensor = self.network.base_model(**inputs, use_cache=False)[0][0]
        finally:
            RUNNING.reset(token)
        if next(running.layers, None) is not None:
            raise ModelError("some of its layers have no attention of the usual kind")
        return hidden.index_select(0, tail.tokens) if tail else hidden

    def attend(self, qkv: list[Tensor], kernels: Kernels, attention: Attention) -> Tensor:
        """Queries, keys and values are (heads, tokens, head size), and have all heads."""
        model = self.model
        whole = self.model.whole
        tokens = len(kernels.positions())
        counts = (whole.heads, whole.kv_heads, whole.kv_heads)
        if [x.shape for x in qkv] != [(count, tokens, model.head_size) for count in counts]:
            raise ModelError("its heads are not those that its config describes")
        spans = (model.share.heads, model.share.kv_heads, model.share.kv_heads)
        own = torch.cat([x[span.start : span.stop].transpose(0, 1) for x, span in zip(qkv, spans, strict=True)], 1)
        out = kernels.attend(Projected(own.flatten(1).to(self.embedding.dtype).contiguous()), attention)
        return self.peers.all_gather(out, [shard.heads * model.head_size for shard in self._group])


class Plug(nn.Module):
    def __init__(self, linear: Linear, peers: Collectives, widths: list[int]) -> None:
        super().__init__()
        self._linear = linear
        self._peers = peers
        self._widths = widths

    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1]).contiguous()
        running = RUNNING.get()
        if running and len(flat) != len(running.kernels.positions()):
            raise ModelError("one of its linear layers does not take one vector for each token")
        y, delta = running.kernels.linear(flat, self._linear) if running else (self._linear.product(flat), None)
        y = self._peers.all_gather(y if delta is None else y.add_(delta), self._widths)
        return y.to(x.dtype).view(*x.shape[:-1], -1)


class SomeExperts(nn.Module):
    def __init__(self, experts: Any, own: range, peers: Collectives) -> None:
        super().__init__()
        self._experts = experts
        self._own = own
        self._peers = peers
        experts.num_experts = len(own)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are (tokens, experts for each). Each pair that is ours runs as a token of its own."""
        pairs = torch.where((chosen >= self._own.start) & (chosen < self._own.stop))
        y = torch.zeros_like(x)
        if len(tokens := pairs[0]):
            parts = self._experts(x[tokens], chosen[pairs][:, None] - self._own.start, weights[pairs][:, None])
            y.index_add_(0, tokens, parts.to(y.dtype))
        return self._peers.all_reduce(y)


def _attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
    running = RUNNING.get()
    assert running
    layer = next(running.layers, None)
    if layer is None or not isinstance(attention_mask, Window) or options.get("s_aux") is not None:
        raise ModelError("its attention has sinks, a mask of its own, or several runs in a layer")
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    attention = Attention(layer, attention_mask.size, scale, options.get("softcap") or 0)
    out = running.hosted.attend([q[0], k[0], v[0]], running.kernels, attention)
    return out.to(q.dtype).view(1, len(out), -1, q.shape[-1]), None


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, lambda local_size=None, **_: Window(local_size or 0))
