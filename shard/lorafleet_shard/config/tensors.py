"""The tensors of a model's checkpoint, and the modules among them that an adapter may target."""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    QK_NORMS,
    SINKS,
    STACKED_MODULES,
    TINKER_MODULES,
    TOWER_PREFIXES,
    V_PROJ,
)
from lorafleet_shard.config.quantization import MXFP4_BLOCK
from lorafleet_shard.config.tensor_parallel import divide

Shapes = Mapping[str, tuple[int, ...]]  # by the names of the tensors
KV_MODULES = ("k_proj", "v_proj", "k_norm", "v_norm")


class Projection(NamedTuple):
    """One of the projections that the kernels know."""

    layer: int
    part: int


def tensor_shapes(model_config: ModelConfig) -> Mapping[str, tuple[int, ...]]:
    """The name and shape of every tensor in the whole checkpoint, were it not quantised."""
    if model_config.transformers_info:
        return model_config.transformers_info.tensors
    hidden_size = model_config.hidden_size
    table = (model_config.vocab_size, hidden_size)
    shapes = {
        f"{model_config.module_path(EMBEDDING)}.weight": table,
        f"{model_config.module_path(FINAL_NORM)}.weight": (hidden_size,),
    }
    if not model_config.tie_word_embeddings:
        shapes["lm_head.weight"] = table
    for block, context in model_config.blocks:
        shapes |= block.tensor_shapes(context)
    for index, layer in enumerate(model_config.layers):
        for norm in model_config.layer_norms.values():
            shapes[f"model.layers.{index}.{norm}.weight"] = (hidden_size,)
        for norm in qk_norms(model_config, index):
            shapes[f"model.layers.{index}.{norm}.weight"] = (layer.head_dim,)
        if model_config.attention_sinks:
            shapes[f"model.layers.{index}.{SINKS}"] = (model_config.unsharded.layers[index].num_attention_heads,)
        if model_config.layer_scalars:
            shapes[f"model.layers.{index}.layer_scalar"] = (1,)
        for part in model_config.parts_in(index):  # in a stacked matrix, the last part's end gives the size
            module, rows, columns = model_config.unsharded.weight_slice(index, part)
            shapes[f"{module}.weight"] = (rows.stop, columns.stop)
            if any(part in parts for parts in model_config.biased_linears):
                shapes[f"{module}.bias"] = (rows.stop,)
    return shapes


def with_stored_experts(model_config: ModelConfig, stored: Shapes | None) -> Shapes:
    """`tensor_shapes`, with the experts in the form that a checkpoint with these tensors has them.

    `models.expert_checkpoint` lists the forms. With no checkpoint they are separate, so random ones are made in pieces.
    """
    shapes = dict(tensor_shapes(model_config))
    modules = {name.rpartition(".")[0] for name in stored or ()}
    for layer, experts in model_config.expert_layers.items():
        projections = experts.stacked_projections(model_config.unsharded.block_context(layer))
        for stack, names in experts.stacks.items():
            name = f"model.layers.{layer}.{experts.module}.{stack}"
            if stored is None or f"model.{projections[names[0]].of_expert(0)}" in modules:
                del shapes[name]
                for expert, own in product(range(experts.num_experts), map(projections.__getitem__, names)):
                    shapes[f"model.{own.of_expert(expert)}.weight"] = (len(own.outputs), len(own.inputs))
            elif f"{name}_blocks" in stored and model_config.quantization_config.get("quant_method") == "mxfp4":
                del shapes[name]
                outputs, inputs = experts.matrix_shape(stack, model_config.hidden_size)
                shapes[f"{name}_scales"] = (experts.num_experts, outputs, inputs // MXFP4_BLOCK)
                shapes[f"{name}_blocks"] = (*shapes[f"{name}_scales"], MXFP4_BLOCK // 2)
            elif stored.get(name) == (experts.num_experts, shapes[name][2], shapes[name][1]):
                shapes[name] = stored[name]  # Qwen3-VL's first checkpoints have each matrix transposed
    return shapes


def qk_norms(model_config: ModelConfig, layer: int) -> tuple[str, ...]:
    """Those of QK_NORMS that the layer has."""
    if not model_config.use_qk_norm or not model_config.layers[layer].num_attention_heads:
        return ()
    return QK_NORMS if model_config.layers[layer].kv_source is None else QK_NORMS[:1]


def is_norm_weight(name: str) -> bool:
    return name.endswith(("norm.weight", "norm_f.weight"))


def gated_norms(model_config: ModelConfig) -> dict[int, str]:
    """By layer, the module of each recurrent block's norm."""
    blocks = enumerate(layer.recurrent_block for layer in model_config.layers)
    return {index: f"layers.{index}.{block.name}.norm" for index, block in blocks if block}


def block_elements(model_config: ModelConfig) -> int:
    """For each token, the activations of the blocks that a Llama lacks. Layers with equal blocks reuse their memory."""
    blocks = sum(block.activation_elements(context) for block, context in dict(model_config.blocks).items())
    # Gated attention holds its projection, with a LoRA delta, beside a copy that has no gates.
    gated = {layer.attention_shape for layer in model_config.layers if layer.gated_attention}
    return blocks + sum(2 * (shape.qkv_size + shape.num_heads * shape.head_dim) for shape in gated)


def unused_prefixes(model_config: ModelConfig) -> tuple[str, ...]:
    """The tensors that a checkpoint or an adapter may hold though they play no part in text, as in Transformers."""
    sharing = [index for index, layer in enumerate(model_config.layers) if layer.kv_source is not None]
    shared = (f"layers.{index}.self_attn.{name}." for index in sharing for name in KV_MODULES)
    return *TOWER_PREFIXES, *model_config.skipped_prefixes, *shared


def target_modules(model_config: ModelConfig) -> dict[str, list[Projection]]:
    """Each linear module that an adapter may have, such as "layers.0.mlp.up_proj", with the projections it stands for.

    A stacked module, such as qkv_proj, stands for several, whose outputs follow each other. The modules' order goes
    into adapters' digests, so it must not change.
    """
    targets: dict[str, list[Projection]] = {}
    has_llama_names = not model_config.transformers_info and not model_config.one_block_layers
    for index, layer in enumerate(model_config.layers):
        own_parts = [part for part in model_config.parts_in(index) if part != V_PROJ or not layer.values_from_keys]
        for part in own_parts:
            module = model_config.projection_specs[index][part].module
            targets.setdefault(module, []).append(Projection(index, part))
            if apart := TINKER_MODULES.get(model_config.projections[part]):
                targets[f"layers.{index}.{apart}"] = [Projection(index, part)]
        for name, parts in STACKED_MODULES.items():
            if has_llama_names and set(parts) <= set(own_parts):
                targets[f"layers.{index}.{name}"] = [Projection(index, part) for part in parts]
    specs = model_config.projection_specs
    for projections in targets.values():
        projections.sort(key=lambda projection: specs[projection.layer][projection.part].first_row)
    return targets


def sharded_tensors(model_config: ModelConfig) -> dict[str, tuple[int, range]]:
    """For a Transformers class: each tensor that shards divide, with the dimension and this shard's range."""
    info = model_config.transformers_info
    assert info
    output_dimension = 1 if info.transposed else 0
    tables = (model_config.module_path(module) for module in (EMBEDDING, HEAD))
    sharded = {f"{table}.weight": (0, model_config.vocab_range) for table in tables}
    for layer in range(model_config.num_hidden_layers):
        for part in range(len(model_config.projections)):
            path, rows, _ = model_config.weight_slice(layer, part)
            sharded[f"{path}.weight"] = output_dimension, rows
            sharded[f"{path}.bias"] = 0, rows
    for name in info.tensors:
        if num_experts := info.experts.get(name.rpartition(".")[0]):
            sharded[name] = 0, divide(range(num_experts), model_config.num_shards)[model_config.shard]
    return {name: held for name, held in sharded.items() if name in info.tensors}
