"""What a runner needs of a loaded model: the fused `Decoder`, or a `TransformersModel` Transformers class."""

from pathlib import Path
from typing import Protocol

from torch import Tensor

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.kernels import Kernels, LinearMethod, Matmul, OutputSelection
from lorafleet_shard.models.checkpoint import Checkpoint
from lorafleet_shard.models.decoder import Decoder
from lorafleet_shard.platform.collectives import Collectives
from lorafleet_shard.platform.device import Device


class Model(Protocol):
    config: ModelConfig
    collectives: Collectives
    embedding: Tensor  # this shard's rows, as are the head's
    lm_head: Matmul
    head_bias: Tensor | None  # whole

    def forward(self, residual: Tensor, kernels: Kernels, selection: OutputSelection | None = None) -> Tensor:
        """From embeddings, which it may overwrite, to hidden states."""


def load_model(
    model_config: ModelConfig,
    folder: Path | None,
    device: Device,
    linear_method: LinearMethod,
    collectives: Collectives,
    self_check: bool = True,
) -> Model:
    """With no folder the weights are random."""
    # This names a missing or damaged file, in either case.
    weights = Checkpoint(folder, model_config, device.torch_device, device.dtype, self_check)
    if not model_config.transformers_info:
        return Decoder(model_config, weights, linear_method, collectives)
    from lorafleet_shard.models.transformers_model import TransformersModel  # Transformers takes seconds to import
    from lorafleet_shard.models.transformers_weights import load_shard

    return TransformersModel(
        model_config, load_shard(model_config, folder, device.torch_device, device.dtype), linear_method, collectives
    )
