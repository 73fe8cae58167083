"""What the decoder needs to know of a model: its dimensions, which optional parts it has, and each shard's share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from lorafleet_shard.config.quantization import QuantizationConfig, parse_quantization
from lorafleet_shard.config.tensor_parallel import Share, divide, in_runs, share_out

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
JOINED = {"self_attn.qkv_proj": QKV, "mlp.gate_up_proj": GATE_UP}  # as some models and trainers store them
EMBEDDING = "embed_tokens"
HEAD = "lm_head"
# Checkpoints and trainers wrap the model in these names.
WRAPPERS = re.compile(r"(?:(?:base_model|language_model|model|module|_orig_mod|transformer|gpt_neox|decoder)\.)*")
VISION_PREFIXES = ("vision_tower.", "multi_modal_projector.")  # the parts of Gemma 3 that text never passes through


class WeightSlice(NamedTuple):
    """A part of a stored matrix."""

    module: str
    rows: range  # outputs
    columns: range  # inputs


@dataclass(frozen=True)
class ModelInfo:
    """What a look at a Transformers class has found. Such a model runs in that class, not in the fused decoder."""

    name: str
    paths: Mapping[str, str]  # of EMBEDDING, HEAD and "layers"
    linears: Mapping[str, tuple[int, int]]  # (inputs, outputs) of those in a layer that adapters may change
    transposed: bool  # they are stored as (inputs, outputs)
    experts: Mapping[str, int]  # how many each module of this path holds, stacked in its tensors
    config: Mapping[str, Any]
    tensors: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class ModelConfig:
    """Of a whole model, or of one shard's part: then `heads`, `kv_heads` and `ffn` count what that shard has."""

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
    biased: tuple[range, ...] = ()  # which of `fused` have a bias
    qk_norm: bool = False
    joined: bool = False  # the checkpoint has the matrices of JOINED
    gelu: bool = False  # in its tanh form, in place of SiLU
    norm_offset: int = 0  # added to every norm's weight
    branch_norms: bool = False  # the outputs of attention and MLP are normed too
    window_rope: Mapping[str, Any] | None = None  # for layers with a window, if theirs differs
    embedding_scale: float = 1
    attention_scale: float = 0  # 0 for the usual one
    attention_cap: float = 0  # a cap makes x into cap * tanh(x / cap); 0 for none
    logit_scale: float = 1
    logit_cap: float = 0
    quantization_config: Mapping[str, Any] = field(default_factory=dict)  # of the checkpoint
    quantize: str = ""  # the flag
    transformers_info: ModelInfo | None = None
    shard: int = 0
    shards: int = 1
    split_from: "ModelConfig | None" = None

    def split(self, shards: int) -> list[Self]:
        if shards == 1:
            return [self]
        return [
            replace(
                self,
                heads=len(share.heads),
                kv_heads=len(share.kv_heads),
                ffn=self.ffn if self.transformers_info else len(share.ffn),
                shard=shard,
                shards=shards,
                split_from=self,
            )
            for shard, share in enumerate(share_out(self.heads, self.kv_heads, self.ffn, self.vocab, shards))
        ]

    @property
    def whole(self) -> "ModelConfig":
        return self.split_from or self

    @property
    def runs_in(self) -> str:
        return f"in Transformers' {self.transformers_info.name}" if self.transformers_info else "in the fused decoder"

    @property
    def group(self) -> "list[ModelConfig]":
        return self.whole.split(self.shards)

    @cached_property
    def share(self) -> Share:
        whole = self.whole
        return share_out(whole.heads, whole.kv_heads, whole.ffn, whole.vocab, self.shards)[self.shard]

    @cached_property
    def quant_config(self) -> QuantizationConfig | None:
        found = parse_quantization(self.quantization_config, self.quantize)
        return found and replace(found, wrapped=self.family == "gemma3")

    @property
    def projections(self) -> tuple[str, ...]:
        return tuple(self.transformers_info.linears) if self.transformers_info else PROJECTIONS

    @property
    def fused(self) -> tuple[range, ...]:
        return tuple(range(i, i + 1) for i in range(len(self.projections))) if self.transformers_info else FUSED

    @cached_property
    def spans(self) -> tuple[tuple[range, range], ...]:
        """Which of the whole model's (inputs, outputs) each projection has here."""
        if self.transformers_info:
            shapes = self.transformers_info.linears.values()
            return tuple((range(inputs), in_runs(outputs, self.shards)[self.shard]) for inputs, outputs in shapes)
        hidden = range(self.hidden)
        ffn = self.share.ffn
        size = self.head_size
        q, kv = (range(heads.start * size, heads.stop * size) for heads in (self.share.heads, self.share.kv_heads))
        return (hidden, q), (hidden, kv), (hidden, kv), (q, hidden), (hidden, ffn), (hidden, ffn), (ffn, hidden)

    @cached_property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """(inputs, outputs) of each projection."""
        return tuple((len(inputs), len(outputs)) for inputs, outputs in self.spans)

    def adds_bias(self, parts: range) -> bool:
        """The shards' outputs of OUT and DOWN are summed, so only the first adds what does not depend on the input."""
        return self.shard == 0 or parts not in (OUT, DOWN) or self.transformers_info is not None

    @property
    def modules(self) -> int:
        return self.layers * len(self.projections)

    @property
    def layer_norms(self) -> dict[int, str]:
        """Those as wide as the hidden state, by their number for `norm_affine_id`."""
        if self.transformers_info:
            return {}
        if not self.branch_norms:
            return {0: "input_layernorm", 1: "post_attention_layernorm"}
        after = {3: "post_attention_layernorm", 4: "post_feedforward_layernorm"}
        return {0: "input_layernorm", 1: "pre_feedforward_layernorm"} | after

    def norm_affine_id(self, layer: int, which: int) -> int:
        """A site is a place where an adapter may scale and shift. A fused linear layer's is its first module's number.

        After those come each layer's norms: 0 before attention, 1 before the MLP, 2 for queries and keys, and with
        `branch_norms` 3 after attention and 4 after the MLP. The final norm is 0 of the layer after the last.
        """
        return self.modules + (5 if self.branch_norms else 3) * layer + which

    @property
    def affines(self) -> int:
        return self.norm_affine_id(self.layers, 0) + 1

    def path(self, module: str) -> str:
        """Transformers' name for a module such as EMBEDDING or "layers.0.mlp.up_proj"."""
        first, dot, rest = module.partition(".")
        paths = self.transformers_info.paths if self.transformers_info else {HEAD: HEAD}
        return paths.get(first, f"model.{first}") + dot + rest

    def cut(self, layer: int, part: int) -> WeightSlice:
        """Where this shard's part of a projection lies in the checkpoint."""
        (inputs, outputs) = self.spans[part]
        name = self.projections[part]
        before = 0
        for joined, parts in JOINED.items() if self.joined else ():
            if part in parts:
                name = joined
                before = sum(size for _, size in self.whole.shapes[parts.start : part])
        return WeightSlice(
            self.path(f"layers.{layer}.{name}"), range(before + outputs.start, before + outputs.stop), inputs
        )

    def sharded_tensors(self) -> dict[str, tuple[int, range]]:
        """For a surveyed model: the tensors that are shared out, each with the dimension and this shard's stretch."""
        assert self.transformers_info
        kept = {f"{self.path(end)}.weight": (0, self.share.vocab) for end in (EMBEDDING, HEAD)}
        for module in range(self.modules):
            path, rows, _ = self.cut(*divmod(module, len(self.projections)))
            kept |= {f"{path}.weight": (int(self.transformers_info.transposed), rows), f"{path}.bias": (0, rows)}
        for name in self.transformers_info.tensors:
            if count := self.transformers_info.experts.get(name.rpartition(".")[0]):
                kept[name] = 0, divide(range(count), self.shards)[self.shard]
        return {name: part for name, part in kept.items() if name in self.transformers_info.tensors}

    def tensors(self) -> Mapping[str, tuple[int, ...]]:
        """The name and shape of every tensor in the whole checkpoint, were it not quantised."""
        if self.transformers_info:
            return self.transformers_info.tensors
        shapes = {"model.embed_tokens.weight": (self.vocab, self.hidden), "model.norm.weight": (self.hidden,)}
        if not self.tied:
            shapes["lm_head.weight"] = (self.vocab, self.hidden)
        for layer in range(self.layers):
            for norm in self.layer_norms.values():
                shapes[f"model.layers.{layer}.{norm}.weight"] = (self.hidden,)
            for norm in ("q_norm", "k_norm") if self.qk_norm else ():
                shapes[f"model.layers.{layer}.self_attn.{norm}.weight"] = (self.head_size,)
            for part in range(len(PROJECTIONS)):  # of a joined matrix, the last part gives the size
                module, rows, columns = self.whole.cut(layer, part)
                shapes[f"{module}.weight"] = (rows.stop, columns.stop)
                if any(part in fused for fused in self.biased):
                    shapes[f"{module}.bias"] = (rows.stop,)
        return shapes


def strip_wrappers(name: str) -> str:
    return WRAPPERS.sub("", name, count=1)
