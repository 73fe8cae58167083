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
from lorafleet_shard.kernels import Attention, Kernels, Linear, LinearMethod, LinearOutput, OutputSelection
from lorafleet_shard.platform.collectives import Collectives

ATTN_IMPLEMENTATION = "lorafleet"


@dataclass
class ForwardContext:
    model: "TransformersModel"
    kernels: Kernels
    layers: Iterator[int]  # those whose attention is still to come


class Window(NamedTuple):
    """Takes a mask's place. Every class says there which layers slide; not all tell their attention function."""

    size: int


FORWARD_CONTEXT: ContextVar[ForwardContext | None] = ContextVar("running", default=None)


class TransformersModel:
    def __init__(
        self, model_config: ModelConfig, hf_model: Any, linear_method: LinearMethod, collectives: Collectives
    ) -> None:
        """`hf_model` holds only this shard's parts of the weights."""
        assert model_config.transformers_info
        self.config = model_config
        self.collectives = collectives
        self.hf_model = hf_model
        self._group = model_config.group
        head = hf_model.get_output_embeddings()
        self.embedding: Tensor = hf_model.get_input_embeddings().weight.data
        self.lm_head = linear_method(head.weight.data, None)
        self.head_bias: Tensor | None = None if head.bias is None else head.bias.data
        hf_model.set_submodule(
            model_config.path(HEAD), nn.Identity()
        )  # lets go of the weight, which may have been packed
        for module in range(model_config.modules):
            layer, part = divmod(module, len(model_config.projections))
            if (
                f"{(path := model_config.cut(layer, part).module)}.weight" in model_config.transformers_info.tensors
            ):  # layers may differ
                own = hf_model.get_submodule(path)
                weight = (
                    own.weight.data.T.contiguous() if model_config.transformers_info.transposed else own.weight.data
                )
                matmul = linear_method(weight, None if own.bias is None else own.bias.data)
                widths = [shard.shapes[part][1] for shard in self._group]
                hf_model.set_submodule(
                    path, ParallelLinear(Linear(matmul, module, (len(weight),)), collectives, widths)
                )
        for path, count in model_config.transformers_info.experts.items() if model_config.shards > 1 else ():
            own = ParallelExperts(
                hf_model.get_submodule(path), divide(range(count), model_config.shards)[model_config.shard], collectives
            )
            hf_model.set_submodule(path, own)
        hf_model.set_attn_implementation(ATTN_IMPLEMENTATION)

    @torch.no_grad()
    def forward(self, residual: Tensor, kernels: Kernels, selection: OutputSelection | None = None) -> Tensor:
        running = ForwardContext(self, kernels, iter(range(self.config.layers)))
        token = FORWARD_CONTEXT.set(running)
        try:
            inputs = {"inputs_embeds": residual[None], "position_ids": kernels.positions()[None].long()}
            hidden: Tensor = self.hf_model.base_model(**inputs, use_cache=False)[0][0]
        finally:
            FORWARD_CONTEXT.reset(token)
        if next(running.layers, None) is not None:
            raise ModelError("some of its layers have no attention of the usual kind")
        return hidden.index_select(0, selection.tokens) if selection else hidden

    def attend(self, qkv: list[Tensor], kernels: Kernels, attention: Attention) -> Tensor:
        """Queries, keys and values are (heads, tokens, head size), and have all heads."""
        model_config = self.config
        whole = self.config.whole
        tokens = len(kernels.positions())
        counts = (whole.heads, whole.kv_heads, whole.kv_heads)
        if [x.shape for x in qkv] != [(count, tokens, model_config.head_size) for count in counts]:
            raise ModelError("its heads are not those that its config describes")
        spans = (model_config.share.heads, model_config.share.kv_heads, model_config.share.kv_heads)
        own = torch.cat([x[span.start : span.stop].transpose(0, 1) for x, span in zip(qkv, spans, strict=True)], 1)
        out = kernels.attend(LinearOutput(own.flatten(1).to(self.embedding.dtype).contiguous()), attention)
        return self.collectives.all_gather(out, [shard.heads * model_config.head_size for shard in self._group])


class ParallelLinear(nn.Module):
    def __init__(self, linear: Linear, collectives: Collectives, widths: list[int]) -> None:
        super().__init__()
        self._linear = linear
        self._collectives = collectives
        self._widths = widths

    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1]).contiguous()
        running = FORWARD_CONTEXT.get()
        if running and len(flat) != len(running.kernels.positions()):
            raise ModelError("one of its linear layers does not take one vector for each token")
        y, delta = running.kernels.linear(flat, self._linear) if running else (self._linear.matmul(flat), None)
        y = self._collectives.all_gather(y if delta is None else y.add_(delta), self._widths)
        return y.to(x.dtype).view(*x.shape[:-1], -1)


class ParallelExperts(nn.Module):
    def __init__(self, experts: Any, own: range, collectives: Collectives) -> None:
        super().__init__()
        self._experts = experts
        self._own = own
        self._collectives = collectives
        experts.num_experts = len(own)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are (tokens, experts for each). Each pair that is ours runs as a token of its own."""
        pairs = torch.where((chosen >= self._own.start) & (chosen < self._own.stop))
        y = torch.zeros_like(x)
        if len(tokens := pairs[0]):
            parts = self._experts(x[tokens], chosen[pairs][:, None] - self._own.start, weights[pairs][:, None])
            y.index_add_(0, tokens, parts.to(y.dtype))
        return self._collectives.all_reduce(y)


def _attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
    running = FORWARD_CONTEXT.get()
    assert running
    layer = next(running.layers, None)
    if layer is None or not isinstance(attention_mask, Window) or options.get("s_aux") is not None:
        raise ModelError("its attention has sinks, a mask of its own, or several runs in a layer")
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    attention = Attention(layer, attention_mask.size, scale, options.get("softcap") or 0)
    out = running.model.attend([q[0], k[0], v[0]], running.kernels, attention)
    return out.to(q.dtype).view(1, len(out), -1, q.shape[-1]), None


transformers.AttentionInterface.register(ATTN_IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(ATTN_IMPLEMENTATION, lambda local_size=None, **_: Window(local_size or 0))
