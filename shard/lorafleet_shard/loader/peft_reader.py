"""Converts every supported PEFT variant into the few forms that the kernels know, which `LoRAWeights` lists.

DoRA, trained biases and trained norms become affines. Saved tables, trained tokens and LoRA on the embedding or the
head become `embed_and_head`. A module is named here without the model's own prefix, as in "layers.0.mlp.up_proj".
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_proto import MAX_ADDED_TOKENS, MAX_RANK
from lorafleet_shard.config.latent_attention import KV_B_PROJ
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    K_PROJ,
    QK_NORMS,
    V_PROJ,
    NormKind,
    strip_wrappers,
)
from lorafleet_shard.config.per_layer_input import PER_LAYER_NORM
from lorafleet_shard.config.tensors import (
    Projection,
    gated_norms,
    qk_norms,
    target_modules,
    tensor_shapes,
    unused_prefixes,
)
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.kernels import expand_to_qkv
from lorafleet_shard.loader.expert_reader import ExpertReader
from lorafleet_shard.loader.peft_config import MERGE_ADVICE, read_config
from lorafleet_shard.loader.peft_file import PeftFile
from lorafleet_shard.loader.sources import CONFIG
from lorafleet_shard.lora.weights import LoRALayerWeights, LoRAWeights
from lorafleet_shard.models.checkpoint import Checkpoint

EMBED_AND_HEAD = (EMBEDDING, HEAD)
TINKER_HEAD = "unembed_tokens"  # that trainer's name for the head
TRAINED_ROWS = "token_adapter.trainable_tokens_delta"  # the role of the tensor for `trainable_token_indices`
NORM_ROWS = 4096  # DoRA's norms are taken over this many rows at a time, so no second copy of a weight is held


class _TrainedRows(NamedTuple):
    """The rows of the embedding or the head that `trainable_token_indices` trained."""

    ids: list[int]
    rows: Tensor  # (ids, hidden size)


class PeftAdapter:
    """Reads a PEFT adapter's files into `lora_weights`, or raises an `AdapterError` that says why it cannot."""

    def __init__(self, files: Mapping[str, bytes], model_config: ModelConfig, base: Callable[[], Checkpoint]) -> None:
        """`base` opens the base model's checkpoint, in float32. An adapter that is only LoRA never calls it."""
        self._model_config = model_config
        self._checkpoint = base
        self._base_shapes = tensor_shapes(model_config)
        linears = target_modules(model_config)
        self._config = read_config(files[CONFIG])
        if self._config.target_parameters and not model_config.expert_layers:
            raise AdapterError(
                "adapter_config.json switches on target_parameters, which is not supported for this model; "
                f"train a plain LoRA, or {MERGE_ADVICE}"
            )
        modules = _adaptable_modules(model_config, linears, self._base_shapes)
        self._file = PeftFile(files, modules, unused_prefixes(model_config))
        if self._config.use_qalora and model_config.quantization_config.get("quant_method") == "gptq":
            raise AdapterError("adapter_config.json switches on use_qalora, which is not supported; train a plain LoRA")
        self.unused_tensors = self._file.unused_tensors
        self.default_scaling = self._config.default_scaling
        self.base_name = ascii(self._config.base_model_name_or_path).strip("'")[:200]
        self.invocation = self._config.alora_invocation_tokens  # activated LoRA applies from these token ids on
        self.lora_weights = LoRAWeights(model_config.vocab_size)
        # Every value from the config that shapes the weights. Their order and types are a part of the digest.
        self._digest_settings: list[object] = []
        for module, projections in linears.items():
            self._read_linear(module, projections)
        for layer in range(model_config.num_hidden_layers):
            for kind, name in model_config.layer_norms.items():
                self._read_norm(f"layers.{layer}.{name}", model_config.norm_affine_id(layer, kind))
            for kind, (name, size) in model_config.latent_norms.items():
                self._read_norm(f"layers.{layer}.{name}", model_config.norm_affine_id(layer, kind), size)
            self._read_qk_norms(layer)
            self._read_experts(layer)
        for layer, module in gated_norms(model_config).items():
            self._read_gated_norm(layer, module)
        if not model_config.transformers_info:
            self._read_norm(FINAL_NORM, model_config.final_norm_affine_id)
        if (size := model_config.per_layer_input_size) and self._has_own_norm(PER_LAYER_NORM):
            self._set_norm_gain(model_config.per_layer_norm_affine_id, self._norm_gain(PER_LAYER_NORM, size))
        self._read_embed_and_head()
        self._file.check_all_taken()
        changes_table = any(name.startswith(EMBEDDING) or "ids" in name for name in self.lora_weights.embed_and_head)
        if self.invocation and changes_table:
            raise AdapterError("alora_invocation_tokens is not supported together with a changed embedding table")

    def digest(self, text: object) -> str:
        """Names this version of the adapter. `text` stands for its chat template and its tokens."""
        return self._file.digest((self._digest_settings, self.invocation, text))

    def _saves(self, module: str) -> bool:
        return any(map(self._config.saves, self._model_config.trained_paths(module)))

    def _base_tensor(self, module: str, kind: str) -> Tensor:
        """The base model's "weight" or "bias" of this module."""
        return self._checkpoint_tensor(f"{self._model_config.module_path(module)}.{kind}")

    def _checkpoint_tensor(self, name: str, *rows: range) -> Tensor:
        if self._model_config.transformers_info and name not in self._checkpoint():
            raise AdapterError(f"it builds on the base model's {name}, which the checkpoint stores under another name")
        return self._checkpoint().tensor(name, *rows)

    def _read_linear(self, module: str, projections: list[Projection]) -> None:
        """Reads one target module: its LoRA, and an affine if it has DoRA or a trained bias."""
        model_config = self._model_config
        if self._saves(module) or self._saves(module.rpartition(".")[0]):
            raise AdapterError(f"modules_to_save covers {module}; only the embedding, the head and norms are supported")
        if module not in self._file.saved_paths:
            return
        if self.invocation and module.endswith(KV_B_PROJ):  # see `models.latent_attention`
            raise AdapterError(
                "alora_invocation_tokens is not supported together with LoRA on kv_b_proj; leave that out"
            )
        shapes = [model_config.projection_shapes[layer][part] for layer, part in projections]
        outputs = [shape.outputs for shape in shapes]
        in_layer = projections[0].layer if module.startswith("layers.") else None
        lora, lora_bias = self._read_lora(module, in_layer, shapes[0].inputs, sum(outputs))
        if lora:
            # The projections of a stacked module share its A, and each gets its own rows of B.
            for projection, lora_b in zip(projections, lora.lora_b.split(outputs), strict=True):
                self._set_lora(projection, LoRALayerWeights(lora.lora_a, lora_b, lora.scaling), module)
        if self._config.use_dora or self._config.lora_bias or self._config.bias != "none":
            affine = self._read_affine(module, projections, sum(outputs), lora, lora_bias)
            if affine.any():
                for projection, own in zip(projections, affine.split(outputs, 1), strict=True):
                    self._add_affine(projection, own)

    def _read_experts(self, layer: int) -> None:
        experts = self._model_config.expert_layers.get(layer)
        if experts and (module := f"layers.{layer}.{experts.module}") in self._file.saved_paths:
            reader = ExpertReader(self._file, self._config, self._model_config, layer, module)
            self._digest_settings += reader.settings
            for name, lora in reader.loras.items():
                self.lora_weights.loras[self._model_config.expert_module_id(layer, name)] = lora

    def _changed_parts(self, layer: int, part: int) -> tuple[int, ...]:
        """Where k_proj gives the values too, the kernels run a copy of it as v_proj, which must change with it."""
        return (K_PROJ, V_PROJ) if part == K_PROJ and self._model_config.layers[layer].values_from_keys else (part,)

    def _set_lora(self, projection: Projection, lora: LoRALayerWeights, module: str) -> None:
        layer = projection.layer
        for part in self._changed_parts(*projection):
            module_id = self._model_config.module_id(layer, part)
            if module_id in self.lora_weights.loras:
                name = self._model_config.projections[part]
                raise AdapterError(f"layers.{layer}.{name} has two sets of tensors, one in {module}")
            self.lora_weights.loras[module_id] = lora

    def _add_affine(self, projection: Projection, own: Tensor) -> None:
        """One affine covers all the projections that run as one matmul. `own` is this one's (2, outputs) of it."""
        model_config = self._model_config
        layer = projection.layer
        fused = next(fused for fused in model_config.fused_linears if projection.part in fused)
        empty = torch.zeros(2, model_config.output_size(layer, fused))
        affine = self.lora_weights.affines.setdefault(model_config.module_id(layer, fused.start), empty)
        for part in self._changed_parts(*projection):
            first = model_config.output_size(layer, range(fused.start, part))
            affine[:, first : first + own.shape[1]] += own

    def _read_affine(
        self,
        module: str,
        projections: list[Projection],
        size: int,
        lora: LoRALayerWeights | None,
        lora_bias: Tensor | None,
    ) -> Tensor:
        """Turns a target module's DoRA magnitude and biases into a gain and a shift, as (2, size)."""
        model_config = self._model_config
        slices = [model_config.weight_slice(layer, part) for layer, part in projections]

        def base(kind: str) -> Tensor:
            if model_config.transformers_info and model_config.transformers_info.transposed:  # as GPT-2's Conv1D is
                return self._base_tensor(module, kind).t()
            return torch.cat([self._checkpoint_tensor(f"{path}.{kind}", rows) for path, rows, _ in slices])

        gain = torch.zeros(size)
        shift = torch.zeros(size) if lora_bias is None else lora_bias
        if lora and self._config.use_dora:
            gain = self._dora_gain(module, base("weight"), lora.to_float32())
        if f"{slices[0].module}.bias" in self._base_shapes:
            if self._config.bias != "none" and self._file.key(module, "bias"):
                shift = shift + self._file.take(module, "bias", (size,)) - base("bias")
            # The base's bias is a part of the output that the gain multiplies, but DoRA must not scale it.
            if gain.any():
                shift = shift - gain * base("bias")
        return torch.stack([gain, shift])

    def _read_lora(
        self, module: str, layer: int | None, inputs: int, outputs: int
    ) -> tuple[LoRALayerWeights | None, Tensor | None]:
        """The module's LoRA, and lora_B's bias times the scaling. Either is None if the adapter lacks it."""
        file = self._file
        config = self._config
        roles = ("lora_embedding_A", "lora_embedding_B") if module == EMBEDDING else ("lora_A.weight", "lora_B.weight")
        keys = [key for role in roles if (key := file.key(module, role))]
        if not keys:
            return None, None
        if len(keys) == 1:
            raise AdapterError(f"lora_A and lora_B come in pairs, but this has no partner: {keys[0]}")
        path = self._configured_path(module, layer)
        rank = config.rank(path)
        if module == HEAD and self._model_config.tie_word_embeddings and config.ensure_weight_tying:
            # A tied head shares the embedding's tensors, and so its rank, but keeps a scaling of its own.
            rank = file.size(EMBEDDING, "lora_embedding_A", dimension=0) or rank
        if not (1 <= rank <= MAX_RANK and config.rank(path) >= 1):
            raise AdapterError(f"{path} has rank {rank}; ranks from 1 to {MAX_RANK} are supported")
        why = f"this model with rank {rank}"
        scaling = config.scaling(path)
        self._digest_settings.append(scaling)
        lora_a = file.take_as_saved(module, roles[0], (rank, inputs), why)
        lora_b = file.take_as_saved(module, roles[1], (outputs, rank), why)
        bias = file.take(module, "lora_B.bias", (outputs,), "lora_bias") * scaling if config.lora_bias else None
        return LoRALayerWeights(lora_a, lora_b, scaling), bias

    def _configured_path(self, module: str, layer: int | None) -> str:
        """The module's path as the config's patterns know it: with the trainer's prefix, or without."""
        saved = self._file.saved_paths[module]
        usual = self._model_config.module_path(module)
        for path in (saved, usual) if "model." in saved else (usual, saved):
            if self._config.targets_parameter(f"{path}.weight"):  # as PEFT reaches a router
                return f"{path}.weight"
            if self._config.targets(path, layer) or (module in EMBED_AND_HEAD and self._config.ensure_weight_tying):
                return path
        raise AdapterError(
            f"it has tensors for {saved}, which target_modules, exclude_modules or layers_to_transform leave out; "
            "adapter_config.json and the weights do not belong together"
        )

    def _dora_gain(self, module: str, weight: Tensor, lora: LoRALayerWeights) -> Tensor:
        """DoRA multiplies each output by its magnitude over the norm of its row of `weight + scaling * B @ A`.

        `weight` is (outputs, inputs). The result is that factor less 1, as (outputs,).
        """
        magnitude = self._file.take(module, "lora_magnitude_vector", (len(weight),), "use_dora")
        norms = [
            torch.addmm(rows, lora_b, lora.lora_a, alpha=lora.scaling).norm(dim=1)
            for rows, lora_b in zip(weight.split(NORM_ROWS), lora.lora_b.split(NORM_ROWS), strict=True)
        ]
        return magnitude / torch.cat(norms) - 1

    def _read_norm(self, module: str, affine_id: int, size: int | None = None) -> None:
        if self._has_own_norm(module):
            self._set_norm_gain(affine_id, self._norm_gain(module, size or self._model_config.hidden_size))

    def _read_qk_norms(self, layer: int) -> None:
        """The norms of the queries and of the keys have one affine, which covers all heads of the fused projection."""
        modules = [f"layers.{layer}.{name}" for name in qk_norms(self._model_config, layer)]
        if not any(map(self._has_own_norm, modules)):
            return
        shape = self._model_config.layers[layer].projected_shape
        gains = torch.zeros(len(QK_NORMS), shape.head_dim)
        for index, module in enumerate(modules):
            if self._has_own_norm(module):
                gains[index] = self._norm_gain(module, shape.head_dim)
        self._set_norm_gain(self._model_config.norm_affine_id(layer, NormKind.QK), expand_to_qkv(gains, shape, value=0))

    def _read_gated_norm(self, layer: int, module: str) -> None:
        """The norm of a recurrent block. Its affine covers all heads, even where they share one weight."""
        block = self._model_config.layers[layer].recurrent_block
        if block and self._has_own_norm(module):
            gain = self._norm_gain(module, block.norm_size).repeat(block.shape.value_size // block.norm_size)
            self._set_norm_gain(self._model_config.norm_affine_id(layer, NormKind.QK), gain)

    def _has_own_norm(self, module: str) -> bool:
        """Whether the adapter has a trained copy of this norm, by `modules_to_save`."""
        if self._saves(module):
            return True
        return self._config.may_save(self._model_config.module_path(module)) and bool(self._file.key(module, "weight"))

    def _norm_gain(self, module: str, size: int) -> Tensor:
        """The adapter's weight of this norm less the base's, as (size,)."""
        return self._file.take(module, "weight", (size,), "modules_to_save") - self._base_tensor(module, "weight")

    def _set_norm_gain(self, affine_id: int, gain: Tensor) -> None:
        self.lora_weights.affines[affine_id] = torch.stack([gain, torch.zeros_like(gain)])

    def _read_embed_and_head(self) -> None:
        """Reads all that the adapter changes in its two (vocabulary, hidden size) tables."""
        has_tensors = self._file.saved_paths.keys() & EMBED_AND_HEAD
        if not (has_tensors or self._config.trainable_token_indices or any(map(self._saves, EMBED_AND_HEAD))):
            return
        copies = self._read_copied_tables()
        self._digest_settings.append(list(copies))
        tables = self._read_base_tables(copies) | copies
        self.lora_weights.vocab_size = self._vocab_size(tables)
        trained = {module: self._read_trained_rows(module) for module in EMBED_AND_HEAD}
        # A tied head gets the embedding's trained rows, unless it has rows or a whole table of its own.
        if self._model_config.tie_word_embeddings and not trained[HEAD] and HEAD not in copies:
            trained[HEAD] = trained[EMBEDDING]
        for module in EMBED_AND_HEAD:
            self._read_table_changes(module, tables.get(module), trained[module])

    def _read_copied_tables(self) -> dict[str, Tensor]:
        """The tables that were trained whole, by `modules_to_save`. With weight tying, naming one saves both."""
        modules = [module for module in EMBED_AND_HEAD if self._saves(module)]
        if modules and self._model_config.tie_word_embeddings and self._config.ensure_weight_tying:
            modules = list(EMBED_AND_HEAD)
        return {module: self._read_table(module, "weight") for module in modules}

    def _read_base_tables(self, copies: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The base's tables as they were in training. `save_embedding_layers` writes them, and PEFT loads them.

        In a tied model the embedding and the head are one tensor, so the table that is loaded last serves both.
        """
        tables = {}
        for module in EMBED_AND_HEAD:
            roles = ("base_layer.weight",) if module in copies else ("weight", "base_layer.weight")
            for role in roles:
                if self._file.key(module, role):
                    tables[module] = self._read_table(module, role)
        if self._model_config.tie_word_embeddings and tables:
            return dict.fromkeys(EMBED_AND_HEAD, list(tables.values())[-1])
        return tables

    def _read_table(self, module: str, role: str) -> Tensor:
        """A (vocabulary, hidden size) table, whatever the size of its vocabulary."""
        why = "this model" if self._file.key(module, role) else "modules_to_save"
        shape = (self._file.size(module, role, dimension=0), self._model_config.hidden_size)
        return self._file.take(module, role, shape, why)

    def _vocab_size(self, tables: Mapping[str, Tensor]) -> int:
        """The size of the adapter's vocabulary, on which its tables and their LoRAs must agree."""
        lora_sizes = {
            self._file.size(HEAD, "lora_B.weight", dimension=0),
            self._file.size(EMBEDDING, "lora_embedding_A", dimension=1),
        }
        sizes = {len(table) for table in tables.values()} | (lora_sizes - {0})
        base_vocab = self._model_config.vocab_size
        vocab = max(sizes, default=base_vocab)
        if len(sizes) > 1 or not 1 <= vocab <= base_vocab + MAX_ADDED_TOKENS:
            raise AdapterError(
                f"its embedding and head have {' and '.join(f'{size:,}' for size in sorted(sizes))} rows; "
                f"both must have the same number, at most {MAX_ADDED_TOKENS:,} above the base's {base_vocab:,}"
            )
        if vocab > base_vocab and self._model_config.per_layer_input_size:
            raise AdapterError(
                f"it adds {vocab - base_vocab} tokens, for which this model has no per-layer embeddings; "
                "train some of the vocabulary's unused tokens instead"
            )
        missing = [module for module in EMBED_AND_HEAD if module not in tables]
        if vocab > base_vocab and missing:
            raise AdapterError(
                f"it adds {vocab - base_vocab} tokens, but has no rows for them in {' or '.join(missing)}; "
                "train with embed_tokens and lm_head in modules_to_save"
            )
        return vocab

    def _read_trained_rows(self, module: str) -> _TrainedRows | None:
        """PEFT calls these rows a delta, but they replace the table's rows and are not added to them."""
        model_config = self._model_config
        ids = self._config.trained_tokens(model_config.module_path(module), is_embedding=module == EMBEDDING)
        if model_config.tie_word_embeddings:
            # A tied head follows the embedding's ids, and its rows may or may not be saved a second time.
            has_rows = self._file.key(module, TRAINED_ROWS)
            if module == HEAD and not has_rows:
                return None
            if has_rows and not ids:
                ids = self._config.trained_tokens(model_config.module_path(EMBEDDING), is_embedding=True)
        if not ids:
            return None
        if len(set(ids)) < len(ids) or not 0 <= min(ids) <= max(ids) < self.lora_weights.vocab_size:
            raise AdapterError(f"trainable_token_indices must be distinct, and below {self.lora_weights.vocab_size:,}")
        self._digest_settings.append(ids)
        rows = self._file.take(module, TRAINED_ROWS, (len(ids), model_config.hidden_size), "trainable_token_indices")
        return _TrainedRows(ids, rows)

    def _read_table_changes(self, module: str, table: Tensor | None, trained: _TrainedRows | None) -> None:
        """Adds one module's tensors to `LoRAWeights.embed_and_head`. `table` is the adapter's own, if it has one."""
        model_config = self._model_config
        vocab = self.lora_weights.vocab_size
        changes = {}
        if module == EMBEDDING:
            lora, lora_bias = self._read_lora(module, layer=None, inputs=vocab, outputs=model_config.hidden_size)
        else:
            lora, lora_bias = self._read_lora(module, layer=None, inputs=model_config.hidden_size, outputs=vocab)
        has_dora = lora is not None and self._config.use_dora
        if table is not None or trained or has_dora:
            base = self._base_tensor(EMBEDDING if model_config.tie_word_embeddings else module, "weight")[:vocab]
            if table is None:
                table = base
            if trained:
                table = table.index_copy(0, torch.tensor(trained.ids), trained.rows)
            # A saved table is often the base's own, or differs in a few rows. Only those and added rows are kept.
            differs = (table[: len(base)] != base).any(1)
            changed = F.pad(differs, (0, vocab - len(base)), value=True)
            if changed.any():
                changes["ids"] = changed.nonzero()[:, 0].int()
                changes["rows"] = table[changed]
        if lora:
            lora = lora.to_float32()
            scaled_b = lora.lora_b * lora.scaling
            # `tall` is (vocabulary, rank), and `wide` is (rank, hidden size).
            if module == EMBEDDING:
                changes["tall"] = lora.lora_a.T
                changes["wide"] = scaled_b.T
            else:
                changes["tall"] = scaled_b
                changes["wide"] = lora.lora_a
            if lora_bias is not None and lora_bias.any():
                changes["shift"] = lora_bias
            if has_dora and table is not None:
                changes["gain"] = self._dora_gain(module, table.T if module == EMBEDDING else table, lora)
        if module == HEAD and f"{model_config.module_path(HEAD)}.bias" in self._base_shapes:
            changes |= self._read_head_bias(changes.get("shift", torch.zeros(vocab)))
        self.lora_weights.embed_and_head |= {f"{module}.{name}": tensor for name, tensor in changes.items()}

    def _read_head_bias(self, shift: Tensor) -> dict[str, Tensor]:
        """Adds a saved bias of the head to this (vocabulary,) shift.

        The base's bias is added after the adapter's changes in any case, so only the difference from it goes in.
        """
        vocab = len(shift)
        if self._file.key(HEAD, "bias") or self._saves(HEAD) or vocab > self._model_config.vocab_size:
            base = self._base_tensor(HEAD, "bias")[:vocab]
            shift = shift + self._file.take(HEAD, "bias", (vocab,)) - F.pad(base, (0, vocab - len(base)))
        return {"shift": shift} if shift.any() else {}


def _adaptable_modules(model_config: ModelConfig, linears: Iterable[str], tensors: Iterable[str]) -> dict[str, str]:
    """Maps the path without wrappers of each module that an adapter may change to its name here."""
    modules = list(linears)
    for layer in range(model_config.num_hidden_layers):
        modules += [
            f"layers.{layer}.{name}" for name in (*model_config.layer_norms.values(), *qk_norms(model_config, layer))
        ]
        modules += [f"layers.{layer}.{name}" for name, _ in model_config.latent_norms.values()]
    if model_config.transformers_info:  # in a model that Transformers runs, a layer may lack some projections
        stored = {name.rpartition(".")[0] for name in tensors}
        modules = [module for module in modules if model_config.module_path(module) in stored]
    else:
        modules += [FINAL_NORM, *gated_norms(model_config).values()]
    if model_config.per_layer_input_size:
        modules.append(PER_LAYER_NORM)
    modules += [f"layers.{layer}.{experts.module}" for layer, experts in model_config.expert_layers.items()]
    by_path = {strip_wrappers(model_config.module_path(module)): module for module in (*EMBED_AND_HEAD, *modules)}
    for other, own in model_config.renamed_modules:
        by_path |= {path.replace(f".{own}.", f".{other}."): module for path, module in by_path.items()}
    return {TINKER_HEAD: HEAD} | by_path
