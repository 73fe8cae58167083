"""The device memory that both back ends work on, all reserved at start."""

import math

from torch import Tensor

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.lora_layout import choose_lora_layout
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels import rope
from lorafleet_shard.lora.pool import LoRAPool
from lorafleet_shard.platform.device import Device


class Workspace:
    def __init__(self, model_config: ModelConfig, capacity: pb.Capacity, device: Device) -> None:
        self.model_config = model_config
        self.capacity = capacity
        self.device = device
        self.max_blocks_per_row = math.ceil(capacity.context / BLOCK_TOKENS)
        num_slots = (capacity.blocks + 1) * BLOCK_TOKENS
        # The CPU's kernels order a layer's elements in another way; see `cpu.source.attention`.
        self.kv = device.zeros(model_config.layers, 2, num_slots, model_config.kv_heads, model_config.head_size)
        self.pool = LoRAPool(model_config, choose_lora_layout(model_config, device.triton), capacity, device)
        self._cos_sin_caches = [
            rope.cos_sin_cache(parameters, model_config.head_size, capacity.context).to(device.torch_device)
            for parameters in (model_config.rope, model_config.window_rope)
            if parameters
        ]

    def cos_sin_cache(self, window: int) -> Tensor | None:
        """For a layer with this window. None where the model's own class deals with positions."""
        return self._cos_sin_caches[-1 if window else 0] if self._cos_sin_caches else None
