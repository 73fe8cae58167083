"""The device memory that both back ends work on, all reserved at start."""

import math

from torch import Tensor

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.lora_layout import choose_layout
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels import rope
from lorafleet_shard.lora.pool import Pool
from lorafleet_shard.platform.device import Device


class Memory:
    def __init__(self, model: ModelConfig, capacity: pb.Capacity, device: Device) -> None:
        self.model = model
        self.capacity = capacity
        self.device = device
        self.row_blocks = math.ceil(capacity.context / BLOCK_TOKENS)
        places = (capacity.blocks + 1) * BLOCK_TOKENS
        # The CPU's kernels order a layer's elements in another way; see `cpu.source.attention`.
        self.kv = device.zeros(model.layers, 2, places, model.kv_heads, model.head_size)
        self.pool = Pool(model, choose_layout(model, device.triton), capacity, device)
        self._angles = [
            rope.angles(parameters, model.head_size, capacity.context).to(device.where)
            for parameters in (model.rope, model.window_rope)
            if parameters
        ]

    def angles(self, window: int) -> Tensor | None:
        """For a layer with this window. None where the model's own class deals with positions."""
        return self._angles[-1 if window else 0] if self._angles else None
