"""The sizes and tensors of a recurrent block, gated DeltaNet or Mamba-2, which `models.recurrent` runs.

Both are forms of linear attention, and are described here in its words. Mamba-2's C, B and x are the queries, keys and
values, its groups are the key heads, and its state size is the size of a key.

Shards divide the key heads, each with the value heads that read it. So a module whose outputs are queries, keys and
values counts as a projection for each.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from lorafleet_shard.config.blocks import BlockContext, ProjectionSpec
from lorafleet_shard.config.tensor_parallel import divide


class RecurrentShape(NamedTuple):
    """The heads of a recurrent block. Consecutive value heads share a head of queries and keys."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int  # the tokens that the convolution sees, its own included

    @property
    def values_per_key(self) -> int:
        return self.num_value_heads // self.num_key_heads

    @property
    def key_size(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, the keys and the values."""
        return 2 * self.key_size + self.value_size

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        """What a sequence keeps: the convolution's latest inputs, and a matrix for each value head."""
        return (self.conv_width - 1, self.channels), (self.num_value_heads, self.key_dim, self.value_dim)


class RecurrentPartition(NamedTuple):
    """What one shard holds of a recurrent block, by the numbers that these have in the whole model."""

    shape: RecurrentShape
    value_heads: range
    keys: range  # columns, which are the same for the queries
    values: range  # columns


@dataclass(frozen=True)
class RecurrentConfig:
    """What the `BlockConfig`s of gated DeltaNet and Mamba-2 share."""

    shape: RecurrentShape
    conv_bias: bool = False

    name: ClassVar[str]  # of its module within a layer
    # The projections to the queries, keys and values; those to the gates; and that to the output.
    linears: ClassVar[tuple[tuple[str, ...], ...]]
    head_parameters: ClassVar[tuple[str, ...]]  # the tensors with a number for each value head

    @property
    def norm_size(self) -> int:
        """The length of the gated norm's weight in the checkpoint."""
        raise NotImplementedError

    @property
    def first_channels(self) -> tuple[int, int, int]:
        """Where the queries, the keys and the values start among the convolution's channels in the checkpoint."""
        raise NotImplementedError

    def projections(self, context: BlockContext) -> dict[str, ProjectionSpec]:
        raise NotImplementedError

    def partition(self, shard: int, num_shards: int) -> RecurrentPartition:
        whole = self.shape
        key_heads = divide(range(whole.num_key_heads), num_shards)[shard]
        value_heads = _scaled(key_heads, whole.values_per_key)
        return RecurrentPartition(
            shape=whole._replace(num_key_heads=len(key_heads), num_value_heads=len(value_heads)),
            value_heads=value_heads,
            keys=_scaled(key_heads, whole.key_dim),
            values=_scaled(value_heads, whole.value_dim),
        )

    def tensor_shapes(self, context: BlockContext) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(self.head_parameters, (self.shape.num_value_heads,))
        shapes["conv1d.weight"] = (self.shape.channels, 1, self.shape.conv_width)
        if self.conv_bias:
            shapes["conv1d.bias"] = (self.shape.channels,)
        shapes["norm.weight"] = (self.norm_size,)
        return {f"model.layers.{context.layer}.{self.name}.{name}": shape for name, shape in shapes.items()}

    def weight_bytes(self, context: BlockContext, item: int) -> int:
        own = self.partition(context.shard, context.num_shards).shape
        in_float32 = own.channels * (own.conv_width + self.conv_bias) + len(self.head_parameters) * own.num_value_heads
        # The norm's weight is held with an element for each of the shard's values, in place of the checkpoint's form.
        return 4 * in_float32 + item * (own.value_size - self.norm_size)

    def activation_elements(self, context: BlockContext) -> int:
        """Both projections with their LoRA deltas, the convolution's output in float32, and the block's output."""
        own = self.partition(context.shard, context.num_shards).shape
        return 4 * own.channels + 3 * own.value_size + 4 * own.num_value_heads


@dataclass(frozen=True)
class DeltaNetConfig(RecurrentConfig):
    """Gated DeltaNet, as in Qwen3.5."""

    name = "linear_attn"
    linears = (
        ("linear_attn.in_proj_q", "linear_attn.in_proj_k", "linear_attn.in_proj_v"),
        ("linear_attn.in_proj_z", "linear_attn.in_proj_a", "linear_attn.in_proj_b"),
        ("linear_attn.out_proj",),
    )
    head_parameters = ("A_log", "dt_bias")

    @property
    def norm_size(self) -> int:
        return self.shape.value_dim  # all heads share it

    @property
    def first_channels(self) -> tuple[int, int, int]:
        return 0, self.shape.key_size, 2 * self.shape.key_size

    def projections(self, context: BlockContext) -> dict[str, ProjectionSpec]:
        _, heads, keys, values = self.partition(context.shard, context.num_shards)
        hidden = range(context.hidden_size)
        layer = f"layers.{context.layer}"
        in_proj_qkv = f"{layer}.{self.name}.in_proj_qkv"
        first_query, first_key, first_value = self.first_channels
        (q, k, v), (z, a, b), (out,) = self.linears
        return {
            q: ProjectionSpec(in_proj_qkv, hidden, keys, first_row=first_query),
            k: ProjectionSpec(in_proj_qkv, hidden, keys, first_row=first_key),
            v: ProjectionSpec(in_proj_qkv, hidden, values, first_row=first_value),
            z: ProjectionSpec(f"{layer}.{z}", hidden, values),
            a: ProjectionSpec(f"{layer}.{a}", hidden, heads),
            b: ProjectionSpec(f"{layer}.{b}", hidden, heads),
            out: ProjectionSpec(f"{layer}.{out}", values, hidden, row_parallel=True),
        }


@dataclass(frozen=True)
class Mamba2Config(RecurrentConfig):
    """Mamba-2, as in Nemotron-H. The outputs of its one `in_proj` are z, x, B, C and dt."""

    name = "mixer"
    linears = (
        ("mixer.in_proj_C", "mixer.in_proj_B", "mixer.in_proj_x"),
        ("mixer.in_proj_z", "mixer.in_proj_dt"),
        ("mixer.out_proj",),
    )
    head_parameters = ("A_log", "dt_bias", "D")

    @property
    def norm_size(self) -> int:
        return self.shape.value_size

    @property
    def first_channels(self) -> tuple[int, int, int]:
        return self.shape.value_size + self.shape.key_size, self.shape.value_size, 0

    def projections(self, context: BlockContext) -> dict[str, ProjectionSpec]:
        _, heads, keys, values = self.partition(context.shard, context.num_shards)
        hidden = range(context.hidden_size)
        layer = f"layers.{context.layer}"
        in_proj = f"{layer}.{self.name}.in_proj"
        z_size = self.shape.value_size
        first_query, first_key, first_value = self.first_channels
        (q, k, v), (z, dt), (out,) = self.linears
        return {
            q: ProjectionSpec(in_proj, hidden, keys, first_row=z_size + first_query),
            k: ProjectionSpec(in_proj, hidden, keys, first_row=z_size + first_key),
            v: ProjectionSpec(in_proj, hidden, values, first_row=z_size + first_value),
            z: ProjectionSpec(in_proj, hidden, values),
            dt: ProjectionSpec(in_proj, hidden, heads, first_row=z_size + self.shape.channels),
            out: ProjectionSpec(f"{layer}.{out}", values, hidden, row_parallel=True),
        }


def _scaled(items: range, size: int) -> range:
    """The elements of these items, each of which has `size`."""
    return range(items.start * size, items.stop * size)
