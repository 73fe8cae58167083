"""The fused decoder, which runs every family in `config.families`: a shard's layers, and the order of their blocks."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from tqdm import tqdm

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import EMBEDDING, FINAL_NORM, NormKind
from lorafleet_shard.config.squared_relu_mlp import SquaredReluMLPConfig
from lorafleet_shard.kernels import (
    Kernels,
    Linear,
    LinearMethod,
    LinearOutput,
    Matmul,
    Norm,
    OutputSelection,
    normalize,
)
from lorafleet_shard.models.block_weights import BlockWeights
from lorafleet_shard.models.checkpoint import HEAD_WEIGHT, Checkpoint
from lorafleet_shard.models.experts import ExpertsBesideMLP, LatentMixtureOfExperts, MixtureOfExperts
from lorafleet_shard.models.latent_attention import LatentSelfAttention
from lorafleet_shard.models.llama_blocks import GatedAttention, GatedMLP, SelfAttention
from lorafleet_shard.models.per_layer_input import PerLayerInput
from lorafleet_shard.models.recurrent import RecurrentMixer
from lorafleet_shard.models.squared_relu_mlp import SquaredReluMLP
from lorafleet_shard.platform.collectives import Collectives


class Mixer(Protocol):
    """A layer's first block, through which a token learns of earlier ones."""

    output_proj: Linear  # row-parallel

    def mix(self, x: Tensor, kernels: Kernels) -> Tensor:
        """From the normalised residual to the input of `output_proj`."""


class FeedForward(Protocol):
    """A layer's second block, which takes each token alone."""

    def forward(self, x: Tensor, kernels: Kernels) -> LinearOutput:
        """From the normalised residual to this shard's term of the block's output."""


@dataclass(frozen=True)
class DecoderLayer:
    """This shard's weights of one layer, in the order in which they are used. It may lack either block."""

    mixer_norm: Norm
    mixer: Mixer | None
    mixer_output_norm: Norm | None
    mlp_norm: Norm
    mlp: FeedForward | None
    experts_beside_mlp: ExpertsBesideMLP | None
    mlp_output_norm: Norm | None
    per_layer_input: PerLayerInput | None


class Decoder:
    """A `Model` of pre-norm layers with a `Mixer` and a `FeedForward`, each built from its own `LayerConfig`."""

    def __init__(
        self, model_config: ModelConfig, weights: Checkpoint, linear_method: LinearMethod, collectives: Collectives
    ) -> None:
        self.config = model_config
        self.collectives = collectives
        self._weights = weights
        self._linear_method = linear_method
        self.embedding = weights.tensor(f"{model_config.module_path(EMBEDDING)}.weight", model_config.vocab_range)
        self.lm_head = self._load_head()
        self.head_bias: Tensor | None = None
        final_norm = self._block_weights(0).norm(
            model_config.module_path(FINAL_NORM), model_config.final_norm_affine_id
        )
        self.norm = self._after_layer(model_config.num_hidden_layers - 1, final_norm)
        indexes = range(model_config.num_hidden_layers)
        progress = tqdm(indexes, "Loading weights", unit="layer", mininterval=0.5, disable=model_config.shard > 0)
        self.layers = [self._load_layer(index) for index in progress]
        self._last_mixer_layer = max(index for index, layer in enumerate(self.layers) if layer.mixer)
        self.uses_torch_ops = weights.mixes_formats or model_config.num_shards > 1

    def forward(self, residual: Tensor, kernels: Kernels, selection: OutputSelection | None = None) -> Tensor:
        """From embeddings, which it overwrites, to hidden states, both (tokens, hidden_size).

        With a `selection`, only those tokens' hidden states are computed. It never waits for the device.
        A branch is the output of a block. The norm that follows adds it to the residual.
        """
        branch = None
        # What the layers need of the embeddings is computed before the residual overwrites them.
        projected = [layer.per_layer_input.project(residual, kernels) for layer in self.layers if layer.per_layer_input]
        token_ids = kernels.token_ids() if projected else None
        for index, layer in enumerate(self.layers):
            if layer.mixer:
                x = kernels.add_norm(residual, branch, layer.mixer_norm)
                x = layer.mixer.mix(x, kernels)
                if selection and index == self._last_mixer_layer:  # the other tokens only had to reach the caches
                    tokens, kernels = selection
                    x = x.index_select(0, tokens)
                    residual = residual.index_select(0, tokens)
                    if token_ids is not None:
                        token_ids = token_ids.index_select(0, tokens)
                        projected[index] = projected[index].index_select(0, tokens)
                branch = kernels.linear(x, layer.mixer.output_proj)
                branch = self._finish_branch(branch, kernels, layer.mixer_output_norm)

            if layer.mlp:
                x = kernels.add_norm(residual, branch, layer.mlp_norm)
                branch = self._finish_mlp(layer.mlp.forward(x, kernels), residual, kernels, layer)

            if layer.per_layer_input and token_ids is not None and branch is not None:
                kernels.add(residual, branch)
                branch = layer.per_layer_input.forward(residual, projected[index], token_ids, kernels)
        return kernels.add_norm(residual, branch, self.norm)

    def _finish_branch(self, branch: LinearOutput, kernels: Kernels, norm: Norm | None) -> LinearOutput:
        """Sums the shards' partial outputs, LoRA deltas included, and applies the branch's own norm if it has one."""
        if self.collectives.num_shards > 1:
            partial = branch.y if branch.delta is None else branch.y.add_(branch.delta)
            branch = LinearOutput(self.collectives.all_reduce(partial))
        return branch if norm is None else LinearOutput(normalize(branch, norm, kernels))

    def _finish_mlp(
        self, branch: LinearOutput, residual: Tensor, kernels: Kernels, layer: DecoderLayer
    ) -> LinearOutput:
        """`_finish_branch` for the MLP. Where experts run beside it, the branch is the norm of the sum of the two."""
        if not (experts := layer.experts_beside_mlp):
            return self._finish_branch(branch, kernels, layer.mlp_output_norm)
        assert layer.mlp_output_norm
        dense = self._finish_branch(branch, kernels, experts.mlp_output_norm)
        routed = self._finish_branch(experts.forward(residual, kernels), kernels, experts.output_norm)
        return LinearOutput(kernels.add_norm(dense.y, routed, layer.mlp_output_norm))

    def _load_head(self) -> Matmul:
        if self.config.tie_word_embeddings:
            return self._linear_method(self.embedding, None)
        return self._linear_method(self._weights.tensor(HEAD_WEIGHT, self.config.vocab_range), None)

    def _load_layer(self, index: int) -> DecoderLayer:
        weights = self._block_weights(index)
        norms = {
            kind: weights.norm(f"model.layers.{index}.{name}", self.config.norm_affine_id(index, kind))
            for kind, name in self.config.layer_norms.items()
        }
        experts_beside_mlp = None
        if NormKind.BEFORE_EXPERTS in norms:
            experts_beside_mlp = ExpertsBesideMLP(weights, self.config.expert_layers[index], norms)
        per_layer_input = None
        if self.config.per_layer_input_size:
            per_layer_input = PerLayerInput(weights, norms[NormKind.AFTER_PER_LAYER_INPUT])
        return DecoderLayer(
            mixer_norm=self._after_layer(index - 1, norms[NormKind.BEFORE_ATTENTION]),
            mixer=_load_mixer(weights),
            mixer_output_norm=norms.get(NormKind.AFTER_ATTENTION),
            mlp_norm=norms[NormKind.BEFORE_ATTENTION if self.config.one_block_layers else NormKind.BEFORE_MLP],
            mlp=_load_mlp(weights),
            experts_beside_mlp=experts_beside_mlp,
            mlp_output_norm=norms.get(NormKind.AFTER_MLP),
            per_layer_input=per_layer_input,
        )

    def _block_weights(self, index: int) -> BlockWeights:
        return BlockWeights(self.config, self._weights, self._linear_method, layer=index)

    def _after_layer(self, index: int, norm: Norm) -> Norm:
        """The norm that follows a layer adds its last branch to the residual, so it also applies the layer's scalar."""
        if index < 0 or not self.config.layer_scalars:
            return norm
        return norm._replace(input_scale=self._weights.tensor(f"model.layers.{index}.layer_scalar").float())


def _load_mixer(weights: BlockWeights) -> Mixer | None:
    layer = weights.config.layers[weights.layer]
    if layer.recurrent_block:
        return RecurrentMixer(weights, layer.recurrent_block)
    if latent := weights.config.latent_attention:
        return LatentSelfAttention(weights, latent)
    if layer.gated_attention:
        return GatedAttention(weights)
    return SelfAttention(weights) if layer.num_attention_heads else None


def _load_mlp(weights: BlockWeights) -> FeedForward | None:
    layer = weights.config.layers[weights.layer]
    if (experts := weights.config.expert_layers.get(weights.layer)) and not layer.intermediate_size:
        if experts.latent:
            return LatentMixtureOfExperts(weights, experts, experts.latent)
        return MixtureOfExperts(weights, experts)
    if any(isinstance(block, SquaredReluMLPConfig) for block in layer.blocks):
        up, down = (weights.config.parts_named(*names) for names in SquaredReluMLPConfig.linears)
        return SquaredReluMLP(weights, up, down)
    return GatedMLP(weights) if layer.intermediate_size else None
