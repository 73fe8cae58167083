"""The sizes and tensors of multi-head latent attention (MLA), which `models.latent_attention` runs."""

from dataclasses import dataclass

from lorafleet_shard.config.blocks import BlockContext, ProjectionSpec
from lorafleet_shard.config.modules import NormKind
from lorafleet_shard.config.tensor_parallel import divide

Q_A_PROJ = "self_attn.q_a_proj"
Q_B_PROJ = "self_attn.q_b_proj"
KV_A_PROJ = "self_attn.kv_a_proj_with_mqa"
KV_B_PROJ = "self_attn.kv_b_proj"
# KV_A_PROJ runs as two projections, since only its first outputs go through a norm.
LATENT = f"{KV_A_PROJ}.latent"
ROPE_KEY = f"{KV_A_PROJ}.rope_key"
# These two take the places that they have in a Llama.
Q_PROJ = "self_attn.q_proj"
OUTPUT = "self_attn.o_proj"

NORM_EPS = 1e-6  # of the block's own norms, whatever the model's rms_norm_eps is


@dataclass(frozen=True)
class LatentAttentionConfig:
    """A `BlockConfig`, under Transformers' names. Shards divide the heads, and each computes the whole latent."""

    num_heads: int
    q_lora_rank: int  # the width that the queries pass through; 0 if q_proj gives them directly
    kv_lora_rank: int  # the latent's width
    qk_nope_head_dim: int  # the part of a head's query and key that has no RoPE
    qk_rope_head_dim: int  # the part that has
    v_head_dim: int
    rope_interleave: bool  # RoPE pairs neighbouring elements, and not those of the first half and the second

    @property
    def linears(self) -> tuple[tuple[str, ...], ...]:
        query = ((Q_A_PROJ,), (Q_B_PROJ,)) if self.q_lora_rank else ()
        return *query, (LATENT,), (ROPE_KEY,), (KV_B_PROJ,)

    @property
    def norms(self) -> dict[NormKind, tuple[str, int]]:
        """Each norm's name within the layer, and its width."""
        norms = {NormKind.KV_LATENT: ("self_attn.kv_a_layernorm", self.kv_lora_rank)}
        if self.q_lora_rank:
            norms[NormKind.QUERY_LATENT] = "self_attn.q_a_layernorm", self.q_lora_rank
        return norms

    def projections(self, context: BlockContext) -> dict[str, ProjectionSpec]:
        prefix = f"layers.{context.layer}."
        hidden = range(context.hidden_size)
        latent = range(self.kv_lora_rank)
        queries = self._own_columns(context, self.qk_nope_head_dim + self.qk_rope_head_dim)
        keys_and_values = self._own_columns(context, self.qk_nope_head_dim + self.v_head_dim)
        values = self._own_columns(context, self.v_head_dim)
        specs = {
            LATENT: ProjectionSpec(prefix + KV_A_PROJ, hidden, latent),
            ROPE_KEY: ProjectionSpec(prefix + KV_A_PROJ, hidden, range(self.qk_rope_head_dim), first_row=len(latent)),
            KV_B_PROJ: ProjectionSpec(prefix + KV_B_PROJ, latent, keys_and_values, dequantized=True),
            OUTPUT: ProjectionSpec(prefix + OUTPUT, values, hidden, row_parallel=True),
        }
        if self.q_lora_rank:
            specs[Q_A_PROJ] = ProjectionSpec(prefix + Q_A_PROJ, hidden, range(self.q_lora_rank))
            specs[Q_B_PROJ] = ProjectionSpec(prefix + Q_B_PROJ, range(self.q_lora_rank), queries)
        else:
            specs[Q_PROJ] = ProjectionSpec(prefix + Q_PROJ, hidden, queries)
        return specs

    def tensor_shapes(self, context: BlockContext) -> dict[str, tuple[int, ...]]:
        return {f"model.layers.{context.layer}.{name}.weight": (size,) for name, size in self.norms.values()}

    def weight_bytes(self, context: BlockContext, item: int) -> int:
        return 0

    def activation_elements(self, context: BlockContext) -> int:
        """The projections' outputs and LoRA deltas. The folded queries and their results count as any attention's."""
        shared = 3 * (self.q_lora_rank + self.kv_lora_rank + self.qk_rope_head_dim)
        head = 3 * self.qk_nope_head_dim + 2 * self.qk_rope_head_dim + self.v_head_dim
        return shared + len(self._own_columns(context, head))

    def _own_columns(self, context: BlockContext, head_size: int) -> range:
        """This shard's part of a tensor that has so many columns for each head."""
        heads = divide(range(self.num_heads), context.num_shards)[context.shard]
        return range(heads.start * head_size, heads.stop * head_size)
