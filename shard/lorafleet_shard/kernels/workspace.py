"""The device memory that the kernels keep between steps: KV cache, recurrent states, LoRA pool and RoPE tables."""

import math

import torch
from torch import Tensor

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.lora_layout import choose_lora_layout
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.scratch.triton import GRAPH_TOKENS
from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels import rope
from lorafleet_shard.lora.pool import LoRAPool
from lorafleet_shard.platform.device import Device


class Workspace:
    """The tensors that outlive a step. They are allocated at start, in the sizes that the router sends as `capacity`.

    kv_caches:       for each layer, (2, KV slots, num_kv_heads, head_dim): the keys, then the values
    states:          for each layer, a float32 tensor (state slots, *shape) for each of its `state_shapes`. Slot 0
                     takes a graph's padding. Each row's slot follows, and then the snapshots of the prefix cache
    pool:            the weights of every loaded adapter
    cos_sin_caches:  for each layer, (context, rotary_dim), or None
    query_scales:    (context,), a factor on the queries at each position, or None
    token_ids:       the step's tokens, where a graph can find them. It is empty unless the model has per-layer inputs
    """

    def __init__(self, model_config: ModelConfig, capacity: pb.Capacity, device: Device) -> None:
        self.model_config = model_config
        self.capacity = capacity
        self.device = device
        self.max_blocks_per_row = math.ceil(capacity.context / BLOCK_TOKENS)
        self.kv_caches = _allocate_kv_caches(model_config, capacity.blocks, device)
        self.states = _allocate_states(model_config, 1 + capacity.rows + capacity.snapshots, device)
        self.pool = LoRAPool(model_config, choose_lora_layout(model_config, device.triton), capacity, device)
        self.cos_sin_caches = _make_cos_sin_caches(model_config, capacity.context, device)
        max_tokens = max(capacity.rows + capacity.prefill_tokens, GRAPH_TOKENS)  # a graph's padding may exceed a step
        self.token_ids = device.zeros(max_tokens if model_config.per_layer_input_size else 0, dtype=torch.int32)
        self.query_scales = None
        if beta := model_config.llama_4_scaling_beta:
            scales = rope.query_scales(model_config.layers[0].rope_parameters, beta, capacity.context)
            self.query_scales = scales.to(device.torch_device)


def _allocate_kv_caches(model_config: ModelConfig, num_blocks: int, device: Device) -> list[Tensor]:
    """Each layer's paged KV cache, in the shape of its `KVCacheSpec`. One block table serves all layers.

    The CPU's kernels order the elements within a block in another way; see `cpu.source.attention`.
    """
    num_slots = (num_blocks + 1) * BLOCK_TOKENS  # block 0 is reserved for padding
    shapes = [layer.kv_cache_spec.shape(num_slots) for layer in model_config.layers]
    lengths = [math.prod(shape) for shape in shapes]
    storage = device.zeros(sum(lengths))  # a single allocation, because the allocator rounds each one up
    return [cache.view(shape) for cache, shape in zip(storage.split(lengths), shapes, strict=True)]


def _allocate_states(model_config: ModelConfig, num_slots: int, device: Device) -> list[tuple[Tensor, ...]]:
    return [
        tuple(device.zeros(num_slots, *shape, dtype=torch.float32) for shape in layer.state_shapes)
        for layer in model_config.layers
    ]


def _make_cos_sin_caches(model_config: ModelConfig, num_positions: int, device: Device) -> list[Tensor | None]:
    """Each layer's RoPE table, or None if the kernels apply no RoPE in it. Layers with the same RoPE share one."""
    tables = {}
    for layer in model_config.layers:
        if layer.rope_parameters and layer.rope_key not in tables:
            table = rope.cos_sin_cache(layer.rope_parameters, layer.head_dim, num_positions)
            tables[layer.rope_key] = table.to(device.torch_device)
    return [tables.get(layer.rope_key) for layer in model_config.layers]
