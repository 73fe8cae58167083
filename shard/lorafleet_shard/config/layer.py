"""One decoder layer's dimensions, and the KV cache that it needs. The layers of a model may all differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from lorafleet_shard.config.blocks import BlockConfig
from lorafleet_shard.config.recurrent import RecurrentConfig


class AttentionShape(NamedTuple):
    """The heads of an attention layer. Layers of one shape share their compiled kernels and a step's work lists."""

    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def queries_per_kv(self) -> int:
        """The query heads that share one KV head (grouped-query attention)."""
        return self.num_heads // self.num_kv_heads

    @property
    def qkv_size(self) -> int:
        """The outputs of the fused projection to queries, keys and values."""
        return (self.num_heads + 2 * self.num_kv_heads) * self.head_dim


@dataclass(frozen=True)
class KVCacheSpec:
    """What one layer keeps of a sequence between steps. Both the memory budget and the allocation follow it."""

    num_kv_heads: int
    head_dim: int
    sliding_window: int  # how many of the latest positions are read; 0 for all
    has_values: bool = True  # in latent attention, a part of each key serves as its value

    def shape(self, num_slots: int) -> tuple[int, ...]:
        """The shape of the layer's paged KV cache, which has a slot for each token. Index 0 is keys, and 1 values."""
        return 2 if self.has_values else 1, num_slots, self.num_kv_heads, self.head_dim


@dataclass(frozen=True)
class LayerConfig:
    """The dimensions of one decoder layer, under Transformers' names. In a shard's config they count what it holds."""

    num_attention_heads: int  # 0 in a layer with no attention, as are the next two
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int  # the gated MLP's width; 0 for none
    sliding_window: int = 0  # how many of the latest positions a token attends to; 0 for all
    # Empty if the kernels apply no RoPE, as when a Transformers class deals with positions itself.
    rope_parameters: Mapping[str, Any] = field(default_factory=dict)
    # With KV sharing, the earlier layer whose keys and values this one reads. It then computes and keeps none itself.
    kv_source: int | None = None
    values_from_keys: bool = False  # k_proj's output serves as the values too, before its norm and RoPE
    latent_size: int = 0  # with latent attention, the first elements of the one KV head. RoPE turns only the others
    gated_attention: bool = False  # q_proj gives a gate after each head, whose sigmoid multiplies the head's output
    # The float32 tensors that one sequence keeps in a recurrent layer, whatever its length. Empty for attention.
    state_shapes: tuple[tuple[int, ...], ...] = ()
    blocks: tuple[BlockConfig, ...] = ()  # any that a Llama's layer lacks

    def without_attention(self) -> Self:
        return replace(
            self, num_attention_heads=0, num_key_value_heads=0, head_dim=0, rope_parameters={}, gated_attention=False
        )

    def with_recurrent_block(self, block: RecurrentConfig) -> Self:
        """The layer with this block in place of its attention."""
        return replace(self.without_attention(), blocks=(block, *self.blocks), state_shapes=block.shape.state_shapes)

    @cached_property
    def recurrent_block(self) -> RecurrentConfig | None:
        return next((block for block in self.blocks if isinstance(block, RecurrentConfig)), None)

    @cached_property
    def attention_shape(self) -> AttentionShape:
        return AttentionShape(self.num_attention_heads, self.num_key_value_heads, self.head_dim)

    @cached_property
    def projected_shape(self) -> AttentionShape:
        """The heads that the layer's own projections give. With KV sharing, those are only the queries."""
        return self.attention_shape if self.kv_source is None else self.attention_shape._replace(num_kv_heads=0)

    @property
    def kv_cache_spec(self) -> KVCacheSpec:
        num_kv_heads = self.projected_shape.num_kv_heads
        return KVCacheSpec(num_kv_heads, self.head_dim, self.sliding_window, has_values=not self.latent_size)

    @property
    def rope_head_dim(self) -> int:
        """The size of a head, as RoPE sees it."""
        return self.head_dim - self.latent_size

    @property
    def rope_key(self) -> tuple[int, str]:
        """Layers with the same key share one table of cosines and sines."""
        return self.rope_head_dim, repr(sorted(self.rope_parameters.items()))
