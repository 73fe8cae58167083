"""What a runner needs of a loaded model: the fused `Decoder`, or a `TransformersModel` Transformers class."""

from pathlib import Path
from typing import Protocol

from torch import Tensor

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.kernels import Kernels, LinearMethod, Matmul, Tail
from lorafleet_shard.models.checkpoint import Checkpoint
from lorafleet_shard.models.decoder import Decoder
from lorafleet_shard.platform.collectives import Collectives
from lorafleet_shard.platform.device import Device


class Network(Protocol):
    model: ModelConfig
    peers: Collectives
    embedding: Tensor  # this shard's rows, as are the head's
    head: Matmul
    head_bias: Tensor | None  # whole

    def forward(self, residual: Tensor, kernels: Kernels, tail: Tail | None = None) -> Tensor:
        """From embeddings, which it may overwrite, to hidden states."""


def load(
    model: ModelConfig,
    folder: Path | None,
    device: Device,
    multiplier: LinearMethod,
    peers: Collectives,
    self_check: bool = True,
) -> Network:
    """With no folder the weights are random."""
    # This names a missing or damaged file, in either case.
    weights = Checkpoint(folder, model, device.where, device.dtype, self_check)
    if not model.survey:
        return Decoder(model, weights, multiplier, peers)
    from lorafleet_shard.models.transformers_model import TransformersModel  # Transformers takes seconds to import
    from lorafleet_shard.models.transformers_weights import load_parts

    return TransformersModel(model, load_parts(model, folder, device.where, device.dtype), multiplier, peers)
