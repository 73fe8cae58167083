"""What the decoder needs to know of a model: its dimensions and which optional parts it has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# The projections of a layer. One's place here, plus 7 for each earlier layer, is its module number.
PROJECTIONS = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
)
# Projections that read the same input run as one matrix product.
QKV, OUT, GATE_UP, DOWN = FUSED = (range(0, 3), range(3, 4), range(4, 6), range(6, 7))


@dataclass(frozen=True)
class Description:
    family: str
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    context: int
    norm_eps: float
    rope: Mapping[str, Any]
    tied: bool
    saved_dtype: str
    windows: tuple[int, ...]  # for each layer, how many positions a token sees; 0 for all
    biased: tuple[range, ...] = ()  # which of FUSED have a bias
    qk_norm: bool = False

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """(inputs, outputs) of each of PROJECTIONS."""
        hidden, ffn = self.hidden, self.ffn
        q, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        return (hidden, q), (hidden, kv), (hidden, kv), (q, hidden), (hidden, ffn), (hidden, ffn), (ffn, hidden)

    @property
    def modules(self) -> int:
        return self.layers * len(PROJECTIONS)

    def norm_site(self, layer: int, which: int) -> int:
        """A site is a place where an adapter may scale and shift. A fused linear layer's is its first module's number.

        After those come three for each layer: 0 before attention, 1 before the MLP, 2 for queries and keys. The final
        norm is 0 of the layer after the last.
        """
        return self.modules + 3 * layer + which

    @property
    def sites(self) -> int:
        return self.norm_site(self.layers, 0) + 1

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every tensor in a checkpoint."""
        shapes = {"model.embed_tokens.weight": (self.vocab, self.hidden), "model.norm.weight": (self.hidden,)}
        if not self.tied:
            shapes["lm_head.weight"] = (self.vocab, self.hidden)
        for layer in range(self.layers):
            at = f"model.layers.{layer}"
            for norm in ("input_layernorm", "post_attention_layernorm"):
                shapes[f"{at}.{norm}.weight"] = (self.hidden,)
            for norm in ("q_norm", "k_norm") if self.qk_norm else ():
                shapes[f"{at}.self_attn.{norm}.weight"] = (self.head_size,)
            for index, (name, (inputs, outputs)) in enumerate(zip(PROJECTIONS, self.shapes, strict=True)):
                shapes[f"{at}.{name}.weight"] = (outputs, inputs)
                if any(index in fused for fused in self.biased):
                    shapes[f"{at}.{name}.bias"] = (outputs,)
        return shapes
