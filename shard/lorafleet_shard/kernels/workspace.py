"""The device memory that the kernels keep between steps: KV cache, recurrent states, LoRA pool and RoPE tables."""

import math
from collections import Counter
from functools import partial

import torch
from torch import Tensor

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.cache_groups import CacheGroup, block_width, group_layers, key_width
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
    group_of_layer:  for each layer, its KV cache group, whose block table and slot mapping it uses
    block_strides:   for each group, what a block's number is multiplied by to give that block in `kv_caches`
    states:          for each layer, a float32 tensor (state slots, *shape) for each of its `state_shapes`. Slot 0
                     takes a graph's padding. Each row's slot follows, and then the snapshots of the prefix cache
    pool:            the weights of every loaded adapter
    cos_sin_caches:  for each layer, (context, rotary_dim), or None. With LongRoPE, the table of the short factors
                     comes first, and that of the long ones starts at row `capacity.short_rope_context`
    query_scales:    (context,), a factor on the queries at each position, or None
    token_ids:       the step's tokens, where a graph can find them. It is empty unless the model has per-layer inputs
    """

    def __init__(self, model_config: ModelConfig, capacity: pb.Capacity, device: Device) -> None:
        self.model_config = model_config
        self.capacity = capacity
        self.device = device
        self.max_blocks_per_row = math.ceil(capacity.context / BLOCK_TOKENS)
        self.group_of_layer = [0] * model_config.num_hidden_layers
        self.block_strides = [1]
        if capacity.windows:
            self._allocate_grouped_kv_caches(group_layers(model_config))
        else:
            self._allocate_kv_caches()
        self.num_groups = len(self.block_strides)
        self._allocate_states()
        self.pool = LoRAPool(model_config, choose_lora_layout(model_config, device.triton), capacity, device)
        self.cos_sin_caches = _make_cos_sin_caches(model_config, capacity, device)
        max_tokens = max(capacity.rows + capacity.prefill_tokens, GRAPH_TOKENS)  # a graph's padding may exceed a step
        self.token_ids = device.zeros(max_tokens if model_config.per_layer_input_size else 0, dtype=torch.int32)
        self.query_scales = None
        if beta := model_config.llama_4_scaling_beta:
            scales = rope.query_scales(model_config.layers[0].rope_parameters, beta, capacity.context)
            self.query_scales = scales.to(device.torch_device)

    @property
    def cache_bytes(self) -> int:
        """Of the KV cache and the recurrent states."""
        return self._kv_storage.nbytes + sum(stack.nbytes for stack in self._state_stacks)

    def make_block_tables(self) -> list[Tensor]:
        """For a back end: an empty table for each KV cache group, as (rows, max_blocks_per_row)."""
        shape = self.capacity.rows, self.max_blocks_per_row
        return [self.device.zeros(*shape, dtype=torch.int32) for _ in range(self.num_groups)]

    def blocks_in_groups(self, block: int) -> range:
        """A block for each group, for a step that no scheduler makes. `block` is from 1 to `capacity.blocks`."""
        return range((block - 1) * self.num_groups + 1, block * self.num_groups + 1)

    def copy_state(self, source: int, target: int) -> None:
        """Copies the recurrent state of all layers from one slot to another. It does not wait for the device."""
        for stack in self._state_stacks:
            stack[:, target].copy_(stack[:, source])

    def _allocate_kv_caches(self) -> None:
        """Gives each layer a KV cache of its own, in the shape of its `KVCacheSpec`. One block table serves them all.

        The CPU's kernels order the elements within a block in another way; see `cpu.source.attention`.
        """
        num_slots = (self.capacity.blocks + 1) * BLOCK_TOKENS  # block 0 is reserved for padding
        shapes = [layer.kv_cache_spec.shape(num_slots) for layer in self.model_config.layers]
        lengths = [math.prod(shape) for shape in shapes]
        self._kv_storage = self.device.zeros(sum(lengths))  # a single allocation, because each one is rounded up
        caches = self._kv_storage.split(lengths)
        self.kv_caches = [cache.view(shape) for cache, shape in zip(caches, shapes, strict=True)]

    def _allocate_grouped_kv_caches(self, groups: list[CacheGroup]) -> None:
        """Makes one pool of blocks for all layers; see `config.cache_groups`.

        A layer's cache is a view of the whole pool, which starts at that layer's part of block 0. In that view, its
        parts of the pool's blocks are `block_strides` blocks apart.
        """
        model_config = self.model_config
        width = block_width(model_config, groups)
        num_blocks = self.capacity.blocks * len(groups) + 1
        self._kv_storage = self.device.zeros(2, num_blocks * BLOCK_TOKENS * width)
        self.kv_caches = [self.device.zeros(*layer.kv_cache_spec.shape(0)) for layer in model_config.layers]
        self.block_strides = [width // key_width(model_config, group.layers[0]) for group in groups]
        for number, group in enumerate(groups):
            for place, layer in enumerate(group.layers):
                start = place * BLOCK_TOKENS * key_width(model_config, layer)
                shape = model_config.layers[layer].kv_cache_spec.shape(num_slots=-1)
                self.kv_caches[layer] = self._kv_storage[:, start:].view(shape)
                self.group_of_layer[layer] = number

    def _allocate_states(self) -> None:
        """Tensors of one shape are stacked over the layers, so that `copy_state` takes only a few launches."""
        layers = self.model_config.layers
        num_slots = 1 + self.capacity.rows + self.capacity.snapshots
        counts = Counter(shape for layer in layers for shape in layer.state_shapes)
        self._state_stacks = [
            self.device.zeros(count, num_slots, *shape, dtype=torch.float32) for shape, count in counts.items()
        ]
        unused = dict(zip(counts, map(iter, self._state_stacks), strict=True))
        self.states = [tuple(next(unused[shape]) for shape in layer.state_shapes) for layer in layers]


def _make_cos_sin_caches(model_config: ModelConfig, capacity: pb.Capacity, device: Device) -> list[Tensor | None]:
    """Each layer's RoPE table, or None if the kernels apply no RoPE in it. Layers with the same RoPE share one."""
    tables = {}
    for layer in model_config.layers:
        if layer.rope_parameters and layer.rope_key not in tables:
            make_table = partial(rope.cos_sin_cache, layer.rope_parameters, layer.rope_head_dim)
            if short_context := capacity.short_rope_context:
                table = torch.cat([make_table(short_context), make_table(capacity.context, long=True)])
            else:
                table = make_table(capacity.context)
            tables[layer.rope_key] = table.to(device.torch_device)
    return [tables.get(layer.rope_key) for layer in model_config.layers]
