"""The fused decoder, which runs every family in `config.families`: a shard's weights, and the order of the kernels.

Tensor parallelism follows Megatron-LM. `qkv_proj` and `gate_up_proj` are column-parallel: each shard computes some of
their outputs. `o_proj` and `down_proj` are row-parallel: each shard takes those same outputs as its inputs, and one
all-reduce sums the results. So a layer costs two collectives.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import (
    DOWN,
    GATE_UP,
    O_PROJ,
    PER_LAYER_EMBEDDING,
    PER_LAYER_GATE,
    PER_LAYER_INPUT,
    PER_LAYER_NORM,
    PER_LAYER_OUTPUT,
    QKV,
    NormKind,
)
from lorafleet_shard.config.tensors import qk_norms
from lorafleet_shard.kernels import (
    Attention,
    Kernels,
    Linear,
    LinearMethod,
    LinearOutput,
    Matmul,
    Norm,
    OutputSelection,
    normalize,
)
from lorafleet_shard.models.checkpoint import EMBEDDING_WEIGHT, HEAD_WEIGHT, Checkpoint
from lorafleet_shard.models.linear import ConcatenatedMatmul
from lorafleet_shard.models.per_layer_input import PerLayerInput
from lorafleet_shard.platform.collectives import Collectives


@dataclass(frozen=True)
class DecoderLayer:
    """This shard's weights of one layer, in the order in which they are used."""

    attention_norm: Norm
    qkv_proj: Linear
    attention: Attention
    o_proj: Linear
    attention_output_norm: Norm | None
    mlp_norm: Norm
    gate_up_proj: Linear
    down_proj: Linear
    mlp_output_norm: Norm | None
    per_layer_input: PerLayerInput | None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv_proj, self.o_proj, self.gate_up_proj, self.down_proj


class Decoder:
    """A `Model` of pre-norm layers with attention and a gated MLP, each built from its own `LayerConfig`."""

    def __init__(
        self, model_config: ModelConfig, weights: Checkpoint, linear_method: LinearMethod, collectives: Collectives
    ) -> None:
        self.config = model_config
        self.collectives = collectives
        self._weights = weights
        self._linear_method = linear_method
        self.embedding = weights.tensor(EMBEDDING_WEIGHT, model_config.vocab_range)
        self.lm_head = self._load_head()
        self.head_bias: Tensor | None = None
        final_norm = self._load_norm("model.norm", model_config.final_norm_affine_id)
        self.norm = self._after_layer(model_config.num_hidden_layers - 1, final_norm)
        indexes = range(model_config.num_hidden_layers)
        progress = tqdm(indexes, "Loading weights", unit="layer", mininterval=0.5, disable=model_config.shard > 0)
        self.layers = [self._load_layer(index) for index in progress]
        mixes_formats = any(
            isinstance(linear.matmul, ConcatenatedMatmul) for layer in self.layers for linear in layer.linears
        )
        self.uses_torch_ops = mixes_formats or model_config.num_shards > 1

    def forward(self, residual: Tensor, kernels: Kernels, selection: OutputSelection | None = None) -> Tensor:
        """From embeddings, which it overwrites, to hidden states, both (tokens, hidden_size).

        With a `selection`, only those tokens' hidden states are computed. It never waits for the device.
        A branch is the output of attention or of the MLP. The norm that follows adds it to the residual.
        """
        branch = None
        # What the layers need of the embeddings is computed before the residual overwrites them.
        projected = [layer.per_layer_input.project(residual, kernels) for layer in self.layers if layer.per_layer_input]
        token_ids = kernels.token_ids() if projected else None
        for index, layer in enumerate(self.layers):
            x = kernels.add_norm(residual, branch, layer.attention_norm)
            x = kernels.attend(kernels.linear(x, layer.qkv_proj), layer.attention)
            if selection and layer is self.layers[-1]:  # of the other tokens, only the keys and values were needed
                tokens, kernels = selection
                x = x.index_select(0, tokens)
                residual = residual.index_select(0, tokens)
                if token_ids is not None:
                    token_ids = token_ids.index_select(0, tokens)
                    projected[index] = projected[index].index_select(0, tokens)
            branch = self._finish_branch(kernels.linear(x, layer.o_proj), kernels, layer.attention_output_norm)

            x = kernels.add_norm(residual, branch, layer.mlp_norm)
            x = kernels.gated_linear(x, layer.gate_up_proj)
            branch = self._finish_branch(kernels.linear(x, layer.down_proj), kernels, layer.mlp_output_norm)

            if layer.per_layer_input and token_ids is not None:
                kernels.add(residual, branch)
                branch = layer.per_layer_input.forward(residual, projected[index], token_ids, kernels)
        return kernels.add_norm(residual, branch, self.norm)

    def _finish_branch(self, branch: LinearOutput, kernels: Kernels, norm: Norm | None) -> LinearOutput:
        """Sums the shards' partial outputs, LoRA deltas included, and applies the branch's own norm if it has one."""
        if self.collectives.num_shards > 1:
            partial = branch.y if branch.delta is None else branch.y.add_(branch.delta)
            branch = LinearOutput(self.collectives.all_reduce(partial))
        return branch if norm is None else LinearOutput(normalize(branch, norm, kernels))

    def _load_head(self) -> Matmul:
        if self.config.tie_word_embeddings:
            return self._linear_method(self.embedding, None)
        return self._linear_method(self._weights.tensor(HEAD_WEIGHT, self.config.vocab_range), None)

    def _load_layer(self, index: int) -> DecoderLayer:
        norms = {
            kind: self._load_norm(f"model.layers.{index}.{name}", self.config.norm_affine_id(index, kind))
            for kind, name in self.config.layer_norms.items()
        }
        return DecoderLayer(
            attention_norm=self._after_layer(index - 1, norms[NormKind.BEFORE_ATTENTION]),
            qkv_proj=self._load_linear(index, QKV),
            attention=self._load_attention(index),
            o_proj=self._load_linear(index, O_PROJ),
            attention_output_norm=norms.get(NormKind.AFTER_ATTENTION),
            mlp_norm=norms[NormKind.BEFORE_MLP],
            gate_up_proj=self._load_linear(index, GATE_UP),
            down_proj=self._load_linear(index, DOWN),
            mlp_output_norm=norms.get(NormKind.AFTER_MLP),
            per_layer_input=self._load_per_layer_input(index, norms.get(NormKind.AFTER_PER_LAYER_INPUT)),
        )

    def _after_layer(self, index: int, norm: Norm) -> Norm:
        """The norm that follows a layer adds its last branch to the residual, so it also applies the layer's scalar."""
        if index < 0 or not self.config.layer_scalars:
            return norm
        return norm._replace(input_scale=self._weights.tensor(f"model.layers.{index}.layer_scalar").float())

    def _load_per_layer_input(self, index: int, output_norm: Norm | None) -> PerLayerInput | None:
        if output_norm is None:
            return None
        config = self.config
        size = config.per_layer_input_size
        columns = range(index * size, (index + 1) * size)
        table = self._weights.tensor(f"model.{PER_LAYER_EMBEDDING}.weight", range(config.vocab_size), columns)
        input_norm = self._load_norm(f"model.{PER_LAYER_NORM}", config.per_layer_norm_affine_id)
        input_scale = table.new_full((1,), config.hidden_size**-0.5, dtype=torch.float32)
        return PerLayerInput(
            input_proj=self._load_linear(index, PER_LAYER_INPUT),
            input_norm=input_norm._replace(input_scale=input_scale),
            table=table.mul_(size**0.5),
            gate_proj=self._load_linear(index, PER_LAYER_GATE),
            output_proj=self._load_linear(index, PER_LAYER_OUTPUT),
            output_norm=output_norm,
        )

    def _load_linear(self, layer: int, parts: range) -> Linear:
        """Fuses these projections, such as `QKV`, into one linear layer."""
        config = self.config
        slices = [config.weight_slice(layer, part) for part in config.parts_in(layer, parts)]
        bias = None
        if parts in config.biased_linears and config.adds_bias(parts):
            bias = torch.cat([self._weights.tensor(f"{module}.bias", rows) for module, rows, _ in slices])
        return Linear(
            matmul=self._weights.matmul(slices, bias, self._linear_method),
            first_module=config.module_id(layer, parts.start),
            output_sizes=tuple(len(weight_slice.rows) for weight_slice in slices),
        )

    def _load_attention(self, index: int) -> Attention:
        config = self.config
        layer = config.layers[index]
        qk_norm = None
        if weights := [self._weights.tensor(f"model.layers.{index}.{name}.weight") for name in qk_norms(config, index)]:
            weight = torch.stack([weights[0], weights[-1]])  # with KV sharing, the second is never read
            qk_norm = Norm(weight + config.norm_weight_offset, config.norm_affine_id(index, NormKind.QK))
        return Attention(
            layer=index if layer.kv_source is None else layer.kv_source,
            shape=layer.attention_shape,
            sliding_window=layer.sliding_window,
            scale=config.attention_scale or layer.head_dim**-0.5,
            softcap=config.attn_logit_softcapping,
            qk_norm=qk_norm,
            value_norm=config.use_value_norm,
            shares_kv=layer.kv_source is not None,
        )

    def _load_norm(self, module: str, affine_id: int) -> Norm:
        return Norm(self._weights.tensor(f"{module}.weight") + self.config.norm_weight_offset, affine_id)
