"""The one decoder: a shard's fused weights, and the order in which a back end's kernels run over them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from lorafleet_shard.config.model import FUSED, PROJECTIONS, ModelConfig
from lorafleet_shard.kernels import Attention, Kernels, Linear, LinearMethod, LinearOutput, Norm, OutputSelection
from lorafleet_shard.models.checkpoint import EMBEDDING, HEAD, Checkpoint
from lorafleet_shard.platform.collectives import Collectives


@dataclass(frozen=True)
class DecoderLayer:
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
    def __init__(
        self, model_config: ModelConfig, weights: Checkpoint, linear_method: LinearMethod, collectives: Collectives
    ) -> None:
        self.config = model_config
        self.collectives = collectives
        self._weights = weights
        self.embedding = weights.tensor(EMBEDDING, model_config.share.vocab)
        self.lm_head = linear_method(
            self.embedding if model_config.tied else weights.tensor(HEAD, model_config.share.vocab), None
        )
        self.head_bias: Tensor | None = None
        self.norm = self._read_norm("model.norm", model_config.norm_affine_id(model_config.layers, 0))
        progress = tqdm(
            range(model_config.layers), "Loading weights", unit="layer", mininterval=0.5, disable=model_config.shard > 0
        )
        self.layers = [self._read_layer(index, linear_method) for index in progress]

    def forward(self, residual: Tensor, kernels: Kernels, selection: OutputSelection | None = None) -> Tensor:
        """From embeddings, which it overwrites, to hidden states. It never waits for the device."""
        branch = None
        for layer in self.layers:
            x = kernels.add_norm(residual, branch, layer.attention_norm)
            x = kernels.attend(kernels.linear(x, layer.qkv), layer.attention)
            if selection and layer is self.layers[-1]:  # of the other tokens, only the keys and values were needed
                tokens, kernels = selection
                x = x.index_select(0, tokens)
                residual = residual.index_select(0, tokens)
            branch = self._whole(kernels.linear(x, layer.out), kernels, layer.out_norm)
            x = kernels.gated_linear(kernels.add_norm(residual, branch, layer.mlp_norm), layer.gate_up)
            branch = self._whole(kernels.linear(x, layer.down), kernels, layer.down_norm)
        return kernels.add_norm(residual, branch, self.norm)

    def _whole(self, branch: LinearOutput, kernels: Kernels, norm: Norm | None) -> LinearOutput:
        """Each shard has one term of the branch, its adapters' included."""
        y, delta = branch
        if self.collectives.shards > 1:
            y, delta = branch = LinearOutput(self.collectives.all_reduce(y if delta is None else y.add_(delta)))
        return (
            LinearOutput(kernels.add_norm(y, None if delta is None else LinearOutput(delta), norm)) if norm else branch
        )

    def _read_layer(self, index: int, linear_method: LinearMethod) -> DecoderLayer:
        model_config = self.config
        weights = self._weights
        at = f"model.layers.{index}"

        def linear(parts: range) -> Linear:
            cuts = [model_config.cut(index, part) for part in parts]
            bias = None
            if parts in model_config.biased and model_config.adds_bias(parts):
                bias = torch.cat([weights.tensor(f"{cut.module}.bias", cut.rows) for cut in cuts])
            outputs = tuple(len(cut.rows) for cut in cuts)
            return Linear(weights.matmul(cuts, bias, linear_method), index * len(PROJECTIONS) + parts.start, outputs)

        qkv, out, gate_up, down = map(linear, FUSED)
        norms = {
            n: self._read_norm(f"{at}.{name}", model_config.norm_affine_id(index, n))
            for n, name in model_config.layer_norms.items()
        }
        qk_norm = None
        if model_config.qk_norm:
            both = torch.stack([weights.tensor(f"{at}.self_attn.{x}_norm.weight") for x in "qk"])
            qk_norm = Norm(both + model_config.norm_offset, model_config.norm_affine_id(index, 2))
        scale = model_config.attention_scale or model_config.head_size**-0.5
        attention = Attention(index, model_config.windows[index], scale, model_config.attention_cap, qk_norm)
        return DecoderLayer(attention, norms[0], norms[1], qkv, out, gate_up, down, norms.get(3), norms.get(4))

    def _read_norm(self, module: str, affine_id: int) -> Norm:
        return Norm(self._weights.tensor(f"{module}.weight") + self.config.norm_offset, affine_id)
