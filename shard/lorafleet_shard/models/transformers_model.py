"""A model in its own Transformers class, with this engine's linear layers and attention plugged in.

The class sees a step as one long sequence, in which each token has its own position. That is safe because only
attention mixes tokens, and it is replaced by this engine's paged attention.

Under tensor parallelism every linear layer is column-parallel, and its outputs are all-gathered at once. Attention is
divided by heads, and a mixture of experts by experts. That takes more collectives than the fused decoder needs, but no
knowledge of the class.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import HEAD
from lorafleet_shard.config.tensor_parallel import divide
from lorafleet_shard.errors import ModelError
from lorafleet_shard.kernels import Attention, Kernels, Linear, LinearMethod, LinearOutput, OutputSelection
from lorafleet_shard.platform.collectives import Collectives

ATTN_IMPLEMENTATION = "lorafleet"  # the name under which Transformers knows this engine's attention


@dataclass
class ForwardContext:
    """The forward pass in progress. The modules that are plugged into the class find their kernels here."""

    model: "TransformersModel"
    kernels: Kernels
    layers: Iterator[int]  # the indexes of the layers whose attention has yet to run


class SlidingWindow(NamedTuple):
    """What the class gets in place of an attention mask, and passes on to `_attention`.

    Every class gives a layer's sliding window to the function that makes its mask. Not all give it to attention.
    """

    size: int  # 0 for full attention


FORWARD_CONTEXT: ContextVar[ForwardContext | None] = ContextVar("forward_context", default=None)


class TransformersModel:
    """A `Model` that runs in its Transformers class, for the families that the fused decoder does not know."""

    def __init__(
        self, model_config: ModelConfig, hf_model: Any, linear_method: LinearMethod, collectives: Collectives
    ) -> None:
        """`hf_model` holds only this shard's parts of the weights."""
        info = model_config.transformers_info
        assert info
        self.config = model_config
        self.collectives = collectives
        self.hf_model = hf_model
        self.uses_torch_ops = True
        shards = model_config.all_shards
        # For each layer, how many outputs of attention each shard computes.
        self._attention_widths = [
            [layer.num_attention_heads * layer.head_dim for layer in layer_of_each_shard]
            for layer_of_each_shard in zip(*(shard.layers for shard in shards), strict=True)
        ]
        head = hf_model.get_output_embeddings()
        self.embedding: Tensor = hf_model.get_input_embeddings().weight.data
        self.lm_head = linear_method(head.weight.data, None)
        self.head_bias: Tensor | None = None if head.bias is None else head.bias.data
        # This lets go of the head's weight, of which `linear_method` may have made a copy.
        hf_model.set_submodule(model_config.module_path(HEAD), nn.Identity())

        for layer, part in product(range(model_config.num_hidden_layers), range(len(model_config.projections))):
            path = model_config.weight_slice(layer, part).module
            if f"{path}.weight" not in info.tensors:  # not every layer has every projection
                continue
            original = hf_model.get_submodule(path)
            weight = original.weight.data.T.contiguous() if info.transposed else original.weight.data
            bias = None if original.bias is None else original.bias.data
            linear = Linear(linear_method(weight, bias), model_config.module_id(layer, part), (len(weight),))
            widths = [shard.projection_shapes[layer][part].outputs for shard in shards]
            hf_model.set_submodule(path, ParallelLinear(linear, collectives, widths))
        if model_config.num_shards > 1:
            for path, num_experts in info.experts.items():
                held = divide(range(num_experts), model_config.num_shards)[model_config.shard]
                hf_model.set_submodule(path, ParallelExperts(hf_model.get_submodule(path), held, collectives))
        hf_model.set_attn_implementation(ATTN_IMPLEMENTATION)

    @torch.no_grad()
    def forward(self, residual: Tensor, kernels: Kernels, selection: OutputSelection | None = None) -> Tensor:
        """From embeddings to hidden states, both (tokens, hidden_size). A `selection` keeps only those tokens."""
        context = ForwardContext(self, kernels, iter(range(self.config.num_hidden_layers)))
        previous = FORWARD_CONTEXT.set(context)
        try:
            inputs = {"inputs_embeds": residual[None], "position_ids": kernels.positions()[None].long()}
            last_hidden_state = self.hf_model.base_model(**inputs, use_cache=False)[0]
            hidden: Tensor = last_hidden_state[0]  # the batch has one sequence
        finally:
            FORWARD_CONTEXT.reset(previous)
        if next(context.layers, None) is not None:
            raise ModelError("some of its layers have no attention of the usual kind")
        return hidden.index_select(0, selection.tokens) if selection else hidden

    def attend(self, qkv: list[Tensor], kernels: Kernels, attention: Attention) -> Tensor:
        """Paged attention. The queries, keys and values are each (heads, tokens, head_dim), with all shards' heads."""
        num_heads, num_kv_heads, head_dim = self.config.unsharded.layers[attention.layer].attention_shape
        tokens = len(kernels.positions())
        if [x.shape for x in qkv] != [(heads, tokens, head_dim) for heads in (num_heads, num_kv_heads, num_kv_heads)]:
            raise ModelError("its heads are not those that its config describes")
        partition = self.config.partitions[attention.layer]
        ranges = (partition.heads, partition.kv_heads, partition.kv_heads)
        # This shard's heads, laid out as a fused qkv_proj gives them: (tokens, heads of all three, head_dim).
        fused = torch.cat([x[held.start : held.stop].transpose(0, 1) for x, held in zip(qkv, ranges, strict=True)], 1)
        out = kernels.attend(LinearOutput(fused.flatten(1).to(self.embedding.dtype).contiguous()), attention)
        return self.collectives.all_gather(out, self._attention_widths[attention.layer])


class ParallelLinear(nn.Module):
    """Replaces one of the class's linear layers. It applies LoRA, and gathers the outputs of all shards."""

    def __init__(self, linear: Linear, collectives: Collectives, widths: list[int]) -> None:
        """`widths` says how many outputs each shard computes."""
        super().__init__()
        self._linear = linear
        self._collectives = collectives
        self._widths = widths

    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1]).contiguous()
        context = FORWARD_CONTEXT.get()
        if context and len(flat) != len(context.kernels.positions()):
            raise ModelError("one of its linear layers does not take one vector for each token")
        if context:
            y, delta = context.kernels.linear(flat, self._linear)
            if delta is not None:
                y.add_(delta)
        else:  # warm-up also runs the class by itself, as a reference
            y = self._linear.matmul(flat)
        y = self._collectives.all_gather(y, self._widths)
        return y.to(x.dtype).view(*x.shape[:-1], -1)


class ParallelExperts(nn.Module):
    """Expert parallelism: wraps the experts that this shard holds, and sums the outputs of all shards."""

    def __init__(self, experts: Any, held: range, collectives: Collectives) -> None:
        super().__init__()
        self._experts = experts
        self._held = held
        self._collectives = collectives
        experts.num_experts = len(held)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """`x` is (tokens, hidden_size). The routing, `topk_ids` and `topk_weights`, is (tokens, experts for each).

        Each pair of a token and an expert that this shard holds is run as a token of its own, with that one expert.
        """
        pairs = torch.where((topk_ids >= self._held.start) & (topk_ids < self._held.stop))
        tokens = pairs[0]
        y = torch.zeros_like(x)
        if len(tokens):
            local_ids = topk_ids[pairs][:, None] - self._held.start
            outputs = self._experts(x[tokens], local_ids, topk_weights[pairs][:, None])
            y.index_add_(0, tokens, outputs.to(y.dtype))
        return self._collectives.all_reduce(y)


def _attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
    """The attention function that Transformers calls, with `q`, `k` and `v` as (1, heads, tokens, head_dim).

    It returns the output as (1, tokens, heads, head_dim), and no attention weights. `s_aux` holds attention sinks.
    """
    context = FORWARD_CONTEXT.get()
    assert context
    layer = next(context.layers, None)
    if layer is None or not isinstance(attention_mask, SlidingWindow) or options.get("s_aux") is not None:
        raise ModelError("its attention has sinks, a mask of its own, or several runs in a layer")
    kept = context.model.config.layers[layer].sliding_window
    if kept and not 0 < attention_mask.size <= kept:
        raise ModelError(f"its layer {layer} looks further back than the sliding_window in config.json")
    attention = Attention(
        layer=layer,
        shape=context.model.config.layers[layer].attention_shape,
        sliding_window=attention_mask.size,
        scale=options.get("scaling") or q.shape[-1] ** -0.5,
        softcap=options.get("softcap") or 0,
    )
    out = context.model.attend([q[0], k[0], v[0]], context.kernels, attention)
    return out.to(q.dtype).view(1, len(out), -1, q.shape[-1]), None


def _attention_mask(local_size: int | None = None, **_: Any) -> SlidingWindow:
    return SlidingWindow(local_size or 0)


transformers.AttentionInterface.register(ATTN_IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(ATTN_IMPLEMENTATION, _attention_mask)
