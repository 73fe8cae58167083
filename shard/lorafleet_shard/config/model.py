"""`ModelConfig`: a model's layers, its optional parts and its projections, whole or as one shard holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from lorafleet_shard.config.blocks import ABSENT, BlockConfig, BlockContext, ProjectionSpec
from lorafleet_shard.config.experts import ExpertsConfig, StackedProjection
from lorafleet_shard.config.latent_attention import LatentAttentionConfig
from lorafleet_shard.config.layer import AttentionShape, LayerConfig
from lorafleet_shard.config.modules import (
    FUSED_LINEARS,
    HEAD,
    K_PROJ,
    PROJECTIONS,
    STACKED_MODULES,
    V_PROJ,
    NormKind,
)
from lorafleet_shard.config.per_layer_input import PerLayerInputConfig
from lorafleet_shard.config.quantization import QuantizationConfig, parse_quantization
from lorafleet_shard.config.recurrent import RecurrentShape
from lorafleet_shard.config.tensor_parallel import LayerPartition, divide, divide_aligned, partition_layer
from lorafleet_shard.errors import ModelError


class ProjectionShape(NamedTuple):
    """The sizes of a linear projection, whose weight is (outputs, inputs)."""

    inputs: int
    outputs: int


class WeightSlice(NamedTuple):
    """A part of a matrix in the checkpoint."""

    module: str
    rows: range  # outputs
    columns: range  # inputs


@dataclass(frozen=True)
class ModelInfo:
    """What inspecting a Transformers class has found. Such a model runs in that class, not in the fused decoder."""

    name: str  # of the class
    paths: Mapping[str, str]  # the class's own paths for EMBEDDING, HEAD and "layers"
    linears: Mapping[str, tuple[int, int]]  # (inputs, outputs) of a layer's linear layers that adapters may change
    transposed: bool  # whether their weights are stored as (inputs, outputs), as in GPT-2
    experts: Mapping[str, int]  # for each module whose tensors stack experts, how many it holds
    config: Mapping[str, Any]  # config.json
    tensors: Mapping[str, tuple[int, ...]]  # the shape of each parameter


@dataclass(frozen=True)
class ModelConfig:
    """Describes a whole model, or, after `split`, the part of it that one shard holds.

    Whatever may differ between layers is in `layers`, and what follows from it is indexed by layer too.
    """

    model_type: str
    layers: tuple[LayerConfig, ...]
    hidden_size: int
    vocab_size: int
    max_model_len: int  # the longest sequence, in tokens
    rms_norm_eps: float
    tie_word_embeddings: bool
    checkpoint_dtype: str  # as config.json gives it

    # How a family departs from Llama:
    biased_linears: tuple[range, ...] = ()  # which of `fused_linears` have a bias
    use_qk_norm: bool = False  # each head of the queries and keys has an RMS norm before RoPE
    use_value_norm: bool = False  # each head of the values has an RMS norm with no weight
    use_gelu: bool = False  # the MLP has GELU, in its tanh form, in place of SiLU
    stacked_checkpoint: bool = False  # the checkpoint holds the matrices of STACKED_MODULES
    norm_weight_offset: int = 0  # added to every norm's weight
    sandwich_norms: bool = False  # the outputs of attention and of the MLP have norms too
    one_block_layers: bool = False  # each layer is a `norm` and a `mixer`, which is a block of any kind
    module_names: Mapping[str, str] = field(default_factory=dict)  # its own names for EMBEDDING and FINAL_NORM
    layer_scalars: bool = False  # each layer ends by multiplying the residual by a number from the checkpoint
    embedding_scale: float = 1
    attention_scale: float = 0  # multiplies the scores; 0 for the usual 1 / sqrt(head_dim)
    attention_sinks: bool = False  # each head has a learned score that joins the softmax, but has no value
    logit_scale: float = 1
    llama_4_scaling_beta: float = 0  # how fast queries grow with their position; see `rope.query_scales`
    is_multimodal: bool = False  # its class wraps the text model together with towers for images or sound
    # Pairs of parts of a module's name: as some checkpoints or adapters have it, and as it is here.
    renamed_modules: tuple[tuple[str, str], ...] = ()
    # Pairs of token ids. The first, such as an image's placeholder, is embedded as the second.
    embedded_as: tuple[tuple[int, int], ...] = ()
    skipped_prefixes: tuple[str, ...] = ()  # of tensors in the checkpoint that Transformers does not load either
    # A soft cap turns x into cap * tanh(x / cap); 0 for none.
    attn_logit_softcapping: float = 0
    final_logit_softcapping: float = 0

    quantization_config: Mapping[str, Any] = field(default_factory=dict)  # from config.json
    quantize: str = ""  # the value of --quantize
    transformers_info: ModelInfo | None = None  # None for a model that runs in the fused decoder

    # Set by `split`:
    shard: int = 0  # the tensor-parallel rank
    num_shards: int = 1
    split_from: "ModelConfig | None" = None

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layers)

    @property
    def has_experts(self) -> bool:
        return bool(self.transformers_info.experts if self.transformers_info else self.expert_layers)

    @cached_property
    def expert_layers(self) -> dict[int, ExpertsConfig]:
        """The fused decoder's mixtures of experts, by layer."""
        return {context.layer: block for block, context in self.blocks if isinstance(block, ExpertsConfig)}

    @property
    def runs_in(self) -> str:
        """Which implementation runs the model, as a phrase for the log."""
        return f"in Transformers' {self.transformers_info.name}" if self.transformers_info else "in the fused decoder"

    @cached_property
    def quant_config(self) -> QuantizationConfig | None:
        """Says how each module is quantised, or is None if none is."""
        parsed = parse_quantization(self.quantization_config, self.quantize)
        return parsed and replace(parsed, is_multimodal=self.is_multimodal)

    @cached_property
    def attention_windows(self) -> Mapping[AttentionShape, set[int]]:
        """Each shape of attention in the model, with the sliding windows of the layers that have it."""
        windows: dict[AttentionShape, set[int]] = {}
        for layer in self.layers:
            if layer.num_attention_heads:
                windows.setdefault(layer.attention_shape, set()).add(layer.kv_cache_spec.sliding_window)
        return windows

    @cached_property
    def recurrent_shapes(self) -> dict[int, RecurrentShape]:
        """The heads that this shard holds of each recurrent block, by layer."""
        blocks = enumerate(layer.recurrent_block for layer in self.layers)
        return {index: block.partition(self.shard, self.num_shards).shape for index, block in blocks if block}

    @cached_property
    def per_layer_input_size(self) -> int:
        """The width of Gemma 4's per-layer inputs; 0 for none."""
        return next((block.size for block in self.layers[0].blocks if isinstance(block, PerLayerInputConfig)), 0)

    @cached_property
    def latent_attention(self) -> LatentAttentionConfig | None:
        """That of every layer, or None."""
        return next((block for block in self.layers[0].blocks if isinstance(block, LatentAttentionConfig)), None)

    @cached_property
    def latent_norms(self) -> dict[NormKind, tuple[str, int]]:
        """The name and the width of each norm within latent attention."""
        return self.latent_attention.norms if self.latent_attention else {}

    @property
    def blocks(self) -> list[tuple[BlockConfig, BlockContext]]:
        """Those of all layers that a Llama lacks."""
        return [(block, self.block_context(index)) for index, layer in enumerate(self.layers) for block in layer.blocks]

    def block_context(self, layer: int) -> BlockContext:
        return BlockContext(layer=layer, hidden_size=self.hidden_size, shard=self.shard, num_shards=self.num_shards)

    @property
    def short_rope_context(self) -> int:
        """With LongRoPE, the longest sequence that has the short factors. It is 0 if there are no others."""
        rope = self.layers[0].rope_parameters
        original = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
        return int(original) if original < self.max_model_len else 0

    # Tensor parallelism

    def split(self, num_shards: int) -> list[Self]:
        """The config of each shard."""
        if num_shards == 1:
            return [self]
        heads = min(shape.num_heads for shape in self.attention_windows)
        key_heads = [shape.num_key_heads for shape in self.recurrent_shapes.values()]
        mlp_sizes = [layer.intermediate_size for layer in self.layers if layer.intermediate_size]
        for experts in self.expert_layers.values():
            mlp_sizes += [experts.intermediate_size, (experts.shared or experts).intermediate_size]
        max_shards = min(heads, self.vocab_size, *key_heads, *mlp_sizes)
        if num_shards > max_shards:
            in_recurrent = f", and {min(key_heads)} key heads or groups in its recurrent layers" if key_heads else ""
            raise ModelError(
                f"{num_shards} shards are too many for a model with {heads} query heads{in_recurrent}; "
                f"--num-shard {max_shards} is the most"
            )
        return [self._for_shard(shard, num_shards) for shard in range(num_shards)]

    def _for_shard(self, shard: int, num_shards: int) -> Self:
        layers = []
        for whole in self.layers:
            own = _partition(whole, shard, num_shards)
            layer = replace(whole, num_attention_heads=len(own.heads), num_key_value_heads=len(own.kv_heads))
            if not self.transformers_info:  # there, every shard gathers all the outputs of each linear layer
                layer = replace(layer, intermediate_size=len(own.intermediate))
            if block := whole.recurrent_block:
                layer = replace(layer, state_shapes=block.partition(shard, num_shards).shape.state_shapes)
            layers.append(layer)
        return replace(self, layers=tuple(layers), shard=shard, num_shards=num_shards, split_from=self)

    @property
    def unsharded(self) -> "ModelConfig":
        """The config of the whole model."""
        return self.split_from or self

    @property
    def all_shards(self) -> "list[ModelConfig]":
        """The config of each shard in this one's group, itself included."""
        return self.unsharded.split(self.num_shards)

    @cached_property
    def partitions(self) -> tuple[LayerPartition, ...]:
        """What this shard holds of each layer."""
        return tuple(_partition(layer, self.shard, self.num_shards) for layer in self.unsharded.layers)

    @cached_property
    def vocab_range(self) -> range:
        """The rows of the embedding and of the head that this shard holds."""
        return divide(range(self.vocab_size), self.num_shards)[self.shard]

    def adds_bias(self, layer: int, parts: range) -> bool:
        """Whether this shard adds a linear layer's bias. A row-parallel layer is summed, so only the first does."""
        return self.shard == 0 or not self.projection_specs[layer][parts.start].row_parallel

    # The projections, which adapters may target

    @cached_property
    def _linear_names(self) -> list[tuple[str, ...]]:
        """The names of the projections that any layer has, grouped by matmul."""
        if self.transformers_info:
            return [(name,) for name in self.transformers_info.linears]
        llama = [PROJECTIONS[parts.start : parts.stop] for parts in FUSED_LINEARS]
        return llama + list(dict.fromkeys(names for block, _ in self.blocks for names in block.linears))

    @cached_property
    def projections(self) -> tuple[str, ...]:
        """Their names within a layer."""
        return tuple(name for names in self._linear_names for name in names)

    @cached_property
    def fused_linears(self) -> tuple[range, ...]:
        """The ranges of `projections` that each run as one matmul."""
        return tuple(self.parts_named(*names) for names in self._linear_names)

    def parts_named(self, *names: str) -> range:
        """The range of `projections` for one group of a block's `linears`."""
        first = self.projections.index(names[0])
        return range(first, first + len(names))

    def parts_in(self, layer: int, parts: range | None = None) -> list[int]:
        """Those of these projections, or of all, that the layer has. With KV sharing, it lacks k_proj and v_proj."""
        shapes = self.projection_shapes[layer]
        return [part for part in parts or range(len(shapes)) if shapes[part].outputs]

    @cached_property
    def projection_specs(self) -> tuple[tuple[ProjectionSpec, ...], ...]:
        """What this shard holds of each projection, indexed by layer and then by part."""
        by_name = [self._usual_projections(layer) for layer in range(self.num_hidden_layers)]
        for block, context in self.blocks:
            by_name[context.layer] |= block.projections(context)
        return tuple(tuple(specs.get(name, ABSENT) for name in self.projections) for specs in by_name)

    def _usual_projections(self, index: int) -> dict[str, ProjectionSpec]:
        """Those of a Llama's that the layer has, or those of a Transformers class."""
        prefix = f"layers.{index}."
        if self.transformers_info:
            return {
                name: ProjectionSpec(prefix + name, range(inputs), divide_aligned(outputs, self.num_shards)[self.shard])
                for name, (inputs, outputs) in self.transformers_info.linears.items()
            }
        layer = self.layers[index]
        heads, kv_heads, intermediate = self.partitions[index]
        hidden = range(self.hidden_size)
        if layer.latent_size:  # its block has projections of its own
            heads = range(0)
        queries = range(heads.start * layer.head_dim, heads.stop * layer.head_dim)
        keys = range(kv_heads.start * layer.head_dim, kv_heads.stop * layer.head_dim)
        q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj = PROJECTIONS
        attention = prefix + ("mixer" if self.one_block_layers else "self_attn")
        specs = {}
        if queries:
            q_outputs = range(2 * queries.start, 2 * queries.stop) if layer.gated_attention else queries
            specs[q_proj] = ProjectionSpec(f"{attention}.q_proj", hidden, q_outputs)
            specs[o_proj] = ProjectionSpec(f"{attention}.o_proj", queries, hidden, row_parallel=True)
        if queries and layer.kv_source is None:
            specs[k_proj] = ProjectionSpec(f"{attention}.k_proj", hidden, keys)
            specs[v_proj] = ProjectionSpec(f"{attention}.v_proj", hidden, keys)
        if intermediate:
            specs[gate_proj] = ProjectionSpec(prefix + gate_proj, hidden, intermediate)
            specs[up_proj] = ProjectionSpec(prefix + up_proj, hidden, intermediate)
            specs[down_proj] = ProjectionSpec(prefix + down_proj, intermediate, hidden, row_parallel=True)
        return specs

    @cached_property
    def projection_shapes(self) -> tuple[tuple[ProjectionShape, ...], ...]:
        """The sizes of `projection_specs`, indexed alike."""
        return tuple(
            tuple(ProjectionShape(len(spec.inputs), len(spec.outputs)) for spec in layer)
            for layer in self.projection_specs
        )

    def output_size(self, layer: int, parts: range) -> int:
        """The outputs of these projections together."""
        return sum(self.projection_shapes[layer][part].outputs for part in parts)

    # The ids under which the LoRA pool's tables hold an adapter's changes

    def module_id(self, layer: int, part: int) -> int:
        """A projection's index among those of the whole model."""
        return layer * len(self.projections) + part

    @cached_property
    def expert_modules(self) -> dict[int, StackedProjection]:
        """The projections of routed experts by their ids, which follow all others. One id stands for a whole stack."""
        stacked = [
            projection
            for layer, experts in self.expert_layers.items()
            for projection in experts.stacked_projections(self.block_context(layer)).values()
        ]
        return dict(enumerate(stacked, start=self.module_id(self.num_hidden_layers, 0)))

    def expert_module_id(self, layer: int, name: str) -> int:
        return next(key for key, own in self.expert_modules.items() if own.layer == layer and own.name == name)

    @cached_property
    def num_modules(self) -> int:
        return self.num_hidden_layers * len(self.projections) + len(self.expert_modules)

    def norm_affine_id(self, layer: int, kind: NormKind) -> int:
        """The id of an adapter's affine on one of a layer's norms.

        An affine is a gain and a shift for each output of a linear layer or norm; see `LoRAWeights`.
        A linear layer's has the id of its first module. Those of the norms follow all of these, layer by layer.
        """
        norms_in_layer = max([NormKind.QK, *self.layer_norms, *self.latent_norms]) + 1
        return self.num_modules + norms_in_layer * layer + kind

    @property
    def final_norm_affine_id(self) -> int:
        """The final norm counts as the first norm of a layer after the last."""
        return self.norm_affine_id(self.num_hidden_layers, NormKind.BEFORE_ATTENTION)

    @property
    def per_layer_norm_affine_id(self) -> int:
        """Of the one norm that the per-layer inputs of all layers go through."""
        return self.final_norm_affine_id + 1

    @cached_property
    def num_affines(self) -> int:
        last = self.per_layer_norm_affine_id if self.per_layer_input_size else self.final_norm_affine_id
        return last + 1

    # The checkpoint

    @cached_property
    def layer_norms(self) -> dict[NormKind, str]:
        """The names of a layer's norms that are as wide as the hidden state."""
        if self.transformers_info:
            return {}
        if self.one_block_layers:
            return {NormKind.BEFORE_ATTENTION: "norm"}
        if not self.sandwich_norms:
            return {NormKind.BEFORE_ATTENTION: "input_layernorm", NormKind.BEFORE_MLP: "post_attention_layernorm"}
        norms = {
            NormKind.BEFORE_ATTENTION: "input_layernorm",
            NormKind.BEFORE_MLP: "pre_feedforward_layernorm",
            NormKind.AFTER_ATTENTION: "post_attention_layernorm",
            NormKind.AFTER_MLP: "post_feedforward_layernorm",
        }
        if self.per_layer_input_size:
            norms[NormKind.AFTER_PER_LAYER_INPUT] = "post_per_layer_input_norm"
        if any(self.layers[layer].intermediate_size for layer in self.expert_layers):
            norms[NormKind.BEFORE_EXPERTS] = "pre_feedforward_layernorm_2"
            norms[NormKind.AFTER_EXPERTS] = "post_feedforward_layernorm_2"
            norms[NormKind.AFTER_MLP_ALONE] = "post_feedforward_layernorm_1"
        return norms

    def module_path(self, module: str) -> str:
        """Transformers' name for a module such as EMBEDDING or "layers.0.mlp.up_proj"."""
        first, dot, rest = module.partition(".")
        paths = self.transformers_info.paths if self.transformers_info else {HEAD: HEAD}
        return paths.get(first, f"model.{self.module_names.get(first, first)}") + dot + rest

    def trained_paths(self, module: str) -> tuple[str, ...]:
        """Each name that a trainer's config may have for a module: `module_path`, and that within a wrapper."""
        path = self.module_path(module)
        if self.is_multimodal and module != HEAD:
            return path, f"model.language_model.{module}"
        return (path,)

    def weight_slice(self, layer: int, part: int) -> WeightSlice:
        """Where this shard's part of a projection lies in the checkpoint."""
        specs = self.projection_specs[layer]
        module, inputs, outputs, first_row, *_ = specs[part]
        if part == V_PROJ and self.layers[layer].values_from_keys:  # a copy, so that no kernel need know of this
            module = specs[K_PROJ].module
        if self.stacked_checkpoint:
            for stacked_name, parts in STACKED_MODULES.items():
                if part in parts:
                    module = f"layers.{layer}.{stacked_name}"
                    first_row = self.unsharded.output_size(layer, range(parts.start, part))
        rows = range(first_row + outputs.start, first_row + outputs.stop)
        return WeightSlice(self.module_path(module), rows, inputs)


def _partition(layer: LayerConfig, shard: int, num_shards: int) -> LayerPartition:
    partitions = partition_layer(
        layer.num_attention_heads, layer.num_key_value_heads, layer.intermediate_size, num_shards
    )
    return partitions[shard]
