"""A mixture of experts, in the MLP's place or beside it. `config.experts` describes it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lorafleet_shard.config.experts import ExpertsConfig, LatentConfig
from lorafleet_shard.config.modules import NormKind
from lorafleet_shard.kernels import Experts, Kernels, LinearOutput, Norm
from lorafleet_shard.models.block_weights import BlockWeights
from lorafleet_shard.models.expert_checkpoint import load_expert_linear
from lorafleet_shard.models.llama_blocks import GatedMLP
from lorafleet_shard.models.squared_relu_mlp import SquaredReluMLP


class MixtureOfExperts:
    """A `FeedForward` of a router and its experts, and perhaps of a shared expert."""

    def __init__(self, weights: BlockWeights, config: ExpertsConfig) -> None:
        parts_named = weights.config.parts_named
        self.router = weights.linear(parts_named(config.router.module))
        self.experts = load_experts(weights, config)
        self.shared_expert: GatedMLP | SquaredReluMLP | None = None
        self.shared_gate = None
        if shared := config.shared:
            gate_up, down, *_ = shared.linears
            mlp_class = SquaredReluMLP if shared.squared_relu else GatedMLP
            self.shared_expert = mlp_class(weights, parts_named(*gate_up), parts_named(*down))
            if shared.gate:
                self.shared_gate = weights.linear(parts_named(shared.gate))

    def forward(self, x: Tensor, kernels: Kernels) -> LinearOutput:
        shared = self.shared_expert.forward(x, kernels) if self.shared_expert else None
        gate = kernels.linear(x, self.shared_gate) if self.shared_gate else None
        return LinearOutput(kernels.experts(x, kernels.linear(x, self.router), self.experts, shared, gate))


class ExpertsBesideMLP:
    """Gemma 4's experts. They read the residual as the MLP does, and each of the two has norms of its own."""

    def __init__(self, weights: BlockWeights, config: ExpertsConfig, norms: Mapping[NormKind, Norm]) -> None:
        model_config = weights.config
        self.router_norm = Norm(
            weight=weights.tensor(config.router.input_scale) * model_config.hidden_size**-0.5,
            affine_id=model_config.norm_affine_id(weights.layer, NormKind.ROUTER),
        )
        self.router = weights.linear(model_config.parts_named(config.router.module))
        self.input_norm = norms[NormKind.BEFORE_EXPERTS]
        self.experts = load_experts(weights, config)
        self.output_norm = norms[NormKind.AFTER_EXPERTS]
        self.mlp_output_norm = norms[NormKind.AFTER_MLP_ALONE]

    def forward(self, residual: Tensor, kernels: Kernels) -> LinearOutput:
        """This shard's term of the experts' output, before `output_norm`."""
        logits = kernels.linear(kernels.add_norm(residual, None, self.router_norm), self.router)
        x = kernels.add_norm(residual, None, self.input_norm)
        return LinearOutput(kernels.experts(x, logits, self.experts, shared=None, gate=None))


class LatentMixtureOfExperts(MixtureOfExperts):
    """A `FeedForward` whose routed experts work between two projections. The router and the shared expert do not."""

    def __init__(self, weights: BlockWeights, config: ExpertsConfig, latent: LatentConfig) -> None:
        super().__init__(weights, config)
        self.input_proj = weights.linear(weights.config.parts_named(latent.input_module))
        self.output_proj = weights.linear(weights.config.parts_named(latent.output_module))

    def forward(self, x: Tensor, kernels: Kernels) -> LinearOutput:
        latents, delta = kernels.linear(x, self.input_proj)
        if delta is not None:
            kernels.add(latents, LinearOutput(delta))
        routed = kernels.experts(latents, kernels.linear(x, self.router), self.experts, shared=None, gate=None)
        output = kernels.linear(routed, self.output_proj)
        if self.shared_expert:
            kernels.add(output.y, self.shared_expert.forward(x, kernels))
        return output


def load_experts(weights: BlockWeights, config: ExpertsConfig) -> Experts:
    """The routed experts alone, for a block to pass to `Kernels.experts`."""

    def vector(name: str) -> Tensor | None:
        """In float32, whatever the model's dtype: a small difference in it can choose another expert."""
        return weights.checkpoint.tensor(f"model.layers.{weights.layer}.{name}", dtype=torch.float32) if name else None

    gate_up_proj, down_proj = (load_expert_linear(weights, config, stack) for stack in config.stacks)
    return Experts(
        config=config,
        gate_up_proj=gate_up_proj,
        down_proj=down_proj,
        choice_bias=vector(config.router.choice_bias),
        expert_scales=vector(config.router.expert_scales),
    )
