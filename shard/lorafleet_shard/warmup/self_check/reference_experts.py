"""A mixture of experts in plain PyTorch, one expert at a time, for `ReferenceKernels`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_shard.config.experts import Activation, ExpertsConfig
from lorafleet_shard.kernels import ExpertLinear, Experts
from lorafleet_shard.lora.weights import LoRAWeights
from lorafleet_shard.quantization.weight import QuantizedWeight


def route(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both (tokens, top_k)."""
    router = experts.config.router
    scores = logits.float().sigmoid() if router.sigmoid else logits.float().softmax(1)
    choices = scores if experts.choice_bias is None else scores + experts.choice_bias
    if router.top_groups < router.num_groups:
        groups = choices.unflatten(1, (router.num_groups, -1))
        dropped = groups.topk(2).values.sum(2).topk(router.num_groups - router.top_groups, largest=False).indices
        choices = groups.scatter(1, dropped[:, :, None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    expert_ids = choices.sort(descending=True, stable=True).indices[:, : router.top_k]
    weights = scores.gather(1, expert_ids)
    if router.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if experts.expert_scales is not None:
        weights = weights * experts.expert_scales[expert_ids]
    return expert_ids, weights * router.scale


def run_experts(x: Tensor, logits: Tensor, experts: Experts, adapter: LoRAWeights) -> Tensor:
    """The weighted sum of each token's routed experts, computed in the dtype of x."""
    expert_ids, weights = route(logits, experts)
    out = torch.zeros_like(x)
    for expert in expert_ids.unique().tolist():
        tokens, places = torch.where(expert_ids == expert)
        y = _linear(x[tokens], experts.gate_up_proj, expert, adapter)
        y = _linear(_activate(y, experts.config), experts.down_proj, expert, adapter)
        out[tokens] += y * weights[tokens, places, None].to(y)
    return out


def _linear(x: Tensor, linear: ExpertLinear, expert: int, adapter: LoRAWeights) -> Tensor:
    from lorafleet_shard.kernels.triton.matmul import GpuMatmul  # a CPU installation has no Triton

    matmul = linear.matmul
    assert isinstance(matmul, GpuMatmul)
    first_row = expert * linear.expert_rows
    rows = slice(first_row, first_row + linear.projections * linear.outputs)
    weight = matmul.weight[rows]
    if isinstance(weight, QuantizedWeight):
        y = F.linear(weight.order_inputs(x), weight.dequantize().to(x))
    else:
        y = F.linear(x, weight.to(x))
    if matmul.bias is not None:
        y += matmul.bias[rows]
    for module, projection in enumerate(y.split(linear.outputs, 1), start=linear.first_module):
        if lora := adapter.loras.get(module):
            projection += x @ lora.lora_a[expert].to(x).T @ lora.lora_b[expert].to(x).T * lora.scaling
    return y


def _activate(y: Tensor, config: ExpertsConfig) -> Tensor:
    if config.activation == Activation.RELU_SQUARED:
        return y.relu().square()
    gate, up = y.chunk(2, 1)
    if config.activation == Activation.CLAMPED:
        gate = gate.clamp(max=config.limit)
        return gate * (config.alpha * gate).sigmoid() * (up.clamp(-config.limit, config.limit) + 1)
    return (F.gelu(gate, approximate="tanh") if config.activation == Activation.GELU else F.silu(gate)) * up
