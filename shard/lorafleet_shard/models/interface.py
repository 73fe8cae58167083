"""What the runner needs of a loaded model, which is the fused `Decoder` or a `TransformersModel`."""

from pathlib import Path
from typing import Protocol

from torch import Tensor

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.kernels import ForwardModel, LinearMethod, Matmul
from lorafleet_shard.models.checkpoint import Checkpoint
from lorafleet_shard.models.decoder import Decoder
from lorafleet_shard.platform.collectives import Collectives
from lorafleet_shard.platform.device import Device


class Model(ForwardModel, Protocol):
    """One shard's part of a model. `EmbedAndHead` applies its embedding and head, and `forward` all that is between."""

    config: ModelConfig
    collectives: Collectives
    embedding: Tensor  # (the tokens in `config.vocab_range`, hidden_size)
    lm_head: Matmul  # gives the logits of the same tokens
    head_bias: Tensor | None  # (vocab_size,)


def load_model(
    model_config: ModelConfig,
    folder: Path | None,
    device: Device,
    linear_method: LinearMethod,
    collectives: Collectives,
    self_check: bool = True,
) -> Model:
    """Loads this shard's part of the model. With no folder the weights are random."""
    # A Transformers class reads the files itself, but this gives a clear error first if one is missing or damaged.
    weights = Checkpoint(folder, model_config, device.torch_device, device.dtype, self_check=self_check)
    if not model_config.transformers_info:
        return Decoder(model_config, weights, linear_method, collectives)
    from lorafleet_shard.models.transformers_model import TransformersModel  # Transformers takes seconds to import
    from lorafleet_shard.models.transformers_weights import load_shard

    hf_model = load_shard(model_config, folder, device.torch_device, device.dtype)
    return TransformersModel(model_config, hf_model, linear_method, collectives)
