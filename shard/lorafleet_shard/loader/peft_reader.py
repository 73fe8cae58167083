"""Reduces every PEFT variant to the few things that kernels know, which `LoRAWeights` lists."""

from collections.abc import Callable, Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_proto import MAX_ADDED_TOKENS, MAX_RANK
from lorafleet_shard.config.model import ModelConfig
from lorafleet_shard.config.modules import EMBEDDING, HEAD, QK_NORMS, STACKED_MODULES, NormKind, strip_wrappers
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.kernels import expand_to_qkv
from lorafleet_shard.loader.peft_config import read_config
from lorafleet_shard.loader.peft_file import PeftFile
from lorafleet_shard.loader.sources import CONFIG
from lorafleet_shard.lora.weights import LoRALayerWeights, LoRAWeights
from lorafleet_shard.models.checkpoint import Checkpoint

EMBED_AND_HEAD = (EMBEDDING, HEAD)
ROWS = "token_adapter.trainable_tokens_delta"
NORM_ROWS = 4096  # DoRA's norms are taken over this many rows of a weight at a time


class PeftAdapter:
    """Reads a PEFT adapter's files into `lora_weights`, or raises an `AdapterError` that says why it cannot."""

    def __init__(self, files: Mapping[str, bytes], model_config: ModelConfig, base: Callable[[], Checkpoint]) -> None:
        """`base` gives the base model's tensors in float32; plain LoRA needs none."""
        self._model_config = model_config
        self._checkpoint = base
        self._stored = model_config.tensor_shapes()
        # The parts of a layer that each name in an adapter stands for.
        linears = {name: range(part, part + 1) for part, name in enumerate(model_config.projections)}
        if not model_config.transformers_info:
            linears |= STACKED_MODULES
        self._config = read_config(files[CONFIG])
        self._file = PeftFile(files, _modules(model_config, linears, self._stored))
        if self._config.use_qalora and model_config.quantization_config.get("quant_method") == "gptq":
            raise AdapterError("adapter_config.json switches on use_qalora, which is not supported; train a plain LoRA")
        self.default_scaling = self._config.default_scaling
        self.base_name = ascii(self._config.base_model_name_or_path).strip("'")[:200]
        self.invocation = self._config.alora_invocation_tokens
        self.lora_weights = LoRAWeights(model_config.vocab_size)
        self._choices: list[object] = []  # all that the config has decided
        for layer in range(model_config.num_hidden_layers):
            for name, parts in linears.items():
                self._read_projection(layer, name, parts)
            for kind, name in model_config.layer_norms.items():
                self._read_norm(f"layers.{layer}.{name}", model_config.norm_affine_id(layer, kind))
            if model_config.use_qk_norm:
                self._read_qk_norms(layer)
        if not model_config.transformers_info:
            self._read_norm("norm", model_config.final_norm_affine_id)
        self._read_embed_and_head()
        self._file.check_all_taken()
        if self.invocation and any(
            name.startswith("embed_tokens") or "ids" in name for name in self.lora_weights.embed_and_head
        ):
            raise AdapterError("alora_invocation_tokens is not supported together with a changed embedding table")

    def digest(self, text: object) -> str:
        return self._file.digest((self._choices, self.invocation, text))

    def _saves(self, module: str) -> bool:
        return self._config.saves(self._model_config.module_path(module))

    def _base(self, module: str, kind: str) -> Tensor:
        return self._base_part(f"{self._model_config.module_path(module)}.{kind}")

    def _base_part(self, name: str, *rows: range) -> Tensor:
        if self._model_config.transformers_info and name not in self._checkpoint():
            raise AdapterError(f"it builds on the base model's {name}, which the checkpoint stores under another name")
        return self._checkpoint().tensor(name, *rows)

    def _read_projection(self, layer: int, name: str, parts: range) -> None:
        model_config = self._model_config
        module = f"layers.{layer}.{name}"
        if self._saves(module) or self._saves(module.rpartition(".")[0]):
            raise AdapterError(f"modules_to_save covers {module}; only the embedding, the head and norms are supported")
        if module not in self._file.saved_paths:
            return
        shapes = model_config.projection_shapes[layer]
        outputs = [shapes[part].outputs for part in parts]
        size = sum(outputs)
        fused = next(fused for fused in model_config.fused_linears if parts.start in fused)

        def base(kind: str) -> Tensor:
            if model_config.transformers_info and model_config.transformers_info.transposed:
                return self._base(module, kind).t()
            slices = [model_config.weight_slice(layer, part) for part in parts]
            return torch.cat([self._base_part(f"{path}.{kind}", rows) for path, rows, _ in slices])

        if lora := self._read_lora(module, layer, shapes[parts.start].inputs, size):
            update = lora[0]
            for part, b in zip(parts, update.lora_b.split(outputs), strict=True):
                own = LoRALayerWeights(update.lora_a, b, update.scaling)
                if self.lora_weights.loras.setdefault(model_config.module_id(layer, part), own) is not own:
                    raise AdapterError(
                        f"layers.{layer}.{model_config.projections[part]} has two sets of tensors, one in {name}"
                    )
        if not (self._config.use_dora or self._config.lora_bias or self._config.bias != "none"):
            return
        gain, shift = torch.zeros(2, size)
        if lora and lora[1] is not None:
            shift = lora[1]
        if lora and self._config.use_dora:
            gain = self._dora_gain(module, base("weight"), lora[0].widened())
        # The base's bias is a part of the output that the gain multiplies, but DoRA must not scale it.
        if f"{model_config.weight_slice(layer, parts.start).module}.bias" in self._stored:
            trained = self._config.bias != "none" and self._file.key(module, "bias")
            if trained:
                shift = shift + self._file.take(module, "bias", (size,)) - base("bias")
            if gain.any():
                shift = shift - gain * base("bias")
        if gain.any() or shift.any():
            # One affine covers all the projections that run as one matmul.
            affine_id = model_config.module_id(layer, fused.start)
            affine = self.lora_weights.affines.setdefault(
                affine_id, torch.zeros(2, model_config.output_size(layer, fused))
            )
            first = model_config.output_size(layer, range(fused.start, parts.start))
            affine[:, first : first + size] += torch.stack([gain, shift])

    def _read_lora(
        self, module: str, layer: int | None, inputs: int, outputs: int
    ) -> tuple[LoRALayerWeights, Tensor | None] | None:
        """The update, and B's bias, if it has one, times the scale."""
        embedding = module == "embed_tokens"
        file = self._file
        config = self._config
        roles = [f"lora_embedding_{half}" if embedding else f"lora_{half}.weight" for half in "AB"]
        if not (keys := [key for role in roles if (key := file.key(module, role))]):
            return None
        if len(keys) == 1:
            raise AdapterError(f"lora_A and lora_B come in pairs, but this has no partner: {keys[0]}")
        path = self._configured_path(module, layer)
        # A tied head shares the embedding's tensors, and so its rank, but keeps a scale of its own.
        shares = module == "lm_head" and self._model_config.tie_word_embeddings and config.ensure_weight_tying
        rank = (shares and file.size("embed_tokens", "lora_embedding_A", 0)) or config.rank(path)
        if not (1 <= rank <= MAX_RANK and config.rank(path) >= 1):
            raise AdapterError(f"{path} has rank {rank}; ranks from 1 to {MAX_RANK} are supported")
        why = f"this model with rank {rank}"
        scale = config.scale(path)
        self._choices.append(scale)
        a = file.take_as_saved(module, roles[0], (rank, inputs), why)
        b = file.take_as_saved(module, roles[1], (outputs, rank), why)
        bias = file.take(module, "lora_B.bias", (outputs,), "lora_bias") * scale if config.lora_bias else None
        return LoRALayerWeights(a, b, scale), bias

    def _configured_path(self, module: str, layer: int | None) -> str:
        """The module's path as the config's patterns know it: with the trainer's prefix, or without."""
        saved = self._file.saved_paths[module]
        usual = self._model_config.module_path(module)
        for path in (saved, usual) if "model." in saved else (usual, saved):
            if self._config.targets(path, layer) or (module in EMBED_AND_HEAD and self._config.ensure_weight_tying):
                return path
        raise AdapterError(
            f"it has tensors for {saved}, which target_modules, exclude_modules or layers_to_transform leave out; "
            "adapter_config.json and the weights do not belong together"
        )

    def _dora_gain(self, module: str, weight: Tensor, update: LoRALayerWeights) -> Tensor:
        magnitude = self._file.take(module, "lora_magnitude_vector", (len(weight),), "use_dora")
        pieces = zip(weight.split(NORM_ROWS), update.lora_b.split(NORM_ROWS), strict=True)
        return (
            magnitude
            / torch.cat([torch.addmm(rows, b, update.lora_a, alpha=update.scaling).norm(dim=1) for rows, b in pieces])
            - 1
        )

    def _read_norm(self, module: str, affine_id: int) -> None:
        if self._has_own_norm(module):
            self._set_norm_gain(affine_id, self._norm_gain(module, self._model_config.hidden_size))

    def _read_qk_norms(self, layer: int) -> None:
        """The norms of the queries and of the keys have one affine, which covers all heads of the fused projection."""
        modules = [f"layers.{layer}.{name}" for name in QK_NORMS]
        if not any(map(self._has_own_norm, modules)):
            return
        shape = self._model_config.layers[layer].attention_shape
        gains = torch.zeros(len(modules), shape.head_dim)
        for index, module in enumerate(modules):
            if self._has_own_norm(module):
                gains[index] = self._norm_gain(module, shape.head_dim)
        self._set_norm_gain(self._model_config.norm_affine_id(layer, NormKind.QK), expand_to_qkv(gains, shape, value=0))

    def _has_own_norm(self, module: str) -> bool:
        if self._saves(module):
            return True
        return self._config.may_save(self._model_config.module_path(module)) and bool(self._file.key(module, "weight"))

    def _norm_gain(self, module: str, size: int) -> Tensor:
        return self._file.take(module, "weight", (size,), "modules_to_save") - self._base(module, "weight")

    def _set_norm_gain(self, affine_id: int, gain: Tensor) -> None:
        self.lora_weights.affines[affine_id] = torch.stack([gain, torch.zeros_like(gain)])

    def _read_embed_and_head(self) -> None:
        model_config = self._model_config
        file = self._file
        config = self._config
        if not (
            file.saved_paths.keys() & EMBED_AND_HEAD
            or config.trainable_token_indices
            or any(map(self._saves, EMBED_AND_HEAD))
        ):
            return
        # Beside its own copies, a file may hold the tables that the base had in training, which PEFT loads over
        # the base's. A tied model has one of those for the embedding and the head.
        tying = (
            model_config.tie_word_embeddings and config.ensure_weight_tying and any(map(self._saves, EMBED_AND_HEAD))
        )
        copies = {
            module: self._read_table(module, "weight") for module in EMBED_AND_HEAD if tying or self._saves(module)
        }
        roles = [
            (module, role)
            for module in EMBED_AND_HEAD
            for role in ("weight", "base_layer.weight")
            if file.key(module, role)
        ]
        under = {
            module: self._read_table(module, role) for module, role in roles if role != "weight" or module not in copies
        }
        if model_config.tie_word_embeddings and under:
            under = dict.fromkeys(EMBED_AND_HEAD, list(under.values())[-1])
        tables = {module: (under | copies).get(module) for module in EMBED_AND_HEAD}
        self._choices.append(list(copies))
        sizes = {len(table) for table in tables.values() if table is not None}
        sizes |= {file.size("lm_head", "lora_B.weight", 0), file.size("embed_tokens", "lora_embedding_A", -1)} - {0}
        base_vocab = model_config.vocab_size
        vocab = max(sizes, default=base_vocab)
        self.lora_weights.vocab_size = vocab
        if len(sizes) > 1 or not 1 <= vocab <= base_vocab + MAX_ADDED_TOKENS:
            raise AdapterError(
                f"its embedding and head have {' and '.join(f'{size:,}' for size in sorted(sizes))} rows; "
                f"both must have the same number, at most {MAX_ADDED_TOKENS:,} above the base's {base_vocab:,}"
            )
        if vocab > base_vocab and (missing := [module for module in EMBED_AND_HEAD if tables[module] is None]):
            raise AdapterError(
                f"it adds {vocab - base_vocab} tokens, but has no rows for them in {' or '.join(missing)}; "
                "train with embed_tokens and lm_head in modules_to_save"
            )
        trained = {module: self._read_trained_rows(module) for module in EMBED_AND_HEAD}
        if (
            model_config.tie_word_embeddings
            and trained["embed_tokens"]
            and not trained["lm_head"]
            and "lm_head" not in copies
        ):
            trained["lm_head"] = trained["embed_tokens"]
        for module in EMBED_AND_HEAD:
            self._read_table_changes(module, tables[module], trained[module])

    def _read_table(self, module: str, role: str) -> Tensor:
        why = "this model" if self._file.key(module, role) else "modules_to_save"
        return self._file.take(module, role, (self._file.size(module, role, 0), self._model_config.hidden_size), why)

    def _read_trained_rows(self, module: str) -> tuple[list[int], Tensor] | None:
        """Despite their name, these replace rows."""
        ids = self._config.trained_tokens(self._model_config.module_path(module), module == EMBEDDING)
        if not ids and self._model_config.tie_word_embeddings and self._file.key(module, ROWS):
            ids = self._config.trained_tokens(self._model_config.module_path(EMBEDDING), True)
        if not ids or (
            module == "lm_head" and self._model_config.tie_word_embeddings and not self._file.key(module, ROWS)
        ):
            return None
        if len(set(ids)) < len(ids) or not 0 <= min(ids) <= max(ids) < self.lora_weights.vocab_size:
            raise AdapterError(f"trainable_token_indices must be distinct, and below {self.lora_weights.vocab_size:,}")
        self._choices.append(ids)
        return ids, self._file.take(module, ROWS, (len(ids), self._model_config.hidden_size), "trainable_token_indices")

    def _read_table_changes(self, module: str, table: Tensor | None, trained: tuple[list[int], Tensor] | None) -> None:
        model_config = self._model_config
        vocab = self.lora_weights.vocab_size
        found = {}
        sides = (vocab, model_config.hidden_size) if module == "embed_tokens" else (model_config.hidden_size, vocab)
        lora = self._read_lora(module, None, *sides)
        dora = lora and self._config.use_dora
        if table is not None or trained or dora:
            base = self._base(EMBEDDING if model_config.tie_word_embeddings else module, "weight")[:vocab]
            table = base if table is None else table
            if trained:
                table = table.index_copy(0, torch.tensor(trained[0]), trained[1])
            # A saved table is often the base's own, or differs in a few rows; only those take memory.
            changed = F.pad((table[: len(base)] != base).any(1), (0, vocab - len(base)), value=True)
            if changed.any():
                found = {"ids": changed.nonzero()[:, 0].int(), "rows": table[changed]}
        if lora:
            update = lora[0].widened()
            bias = lora[1]
            b = update.lora_b * update.scaling
            found["tall"], found["wide"] = (update.lora_a.T, b.T) if module == "embed_tokens" else (b, update.lora_a)
            if bias is not None and bias.any():
                found["shift"] = bias
            if dora and table is not None:
                found["gain"] = self._dora_gain(module, table.T if module == "embed_tokens" else table, update)
        if module == HEAD and f"{model_config.module_path(HEAD)}.bias" in self._stored:
            found |= self._read_head_bias(found.get("shift", torch.zeros(vocab)))
        self.lora_weights.embed_and_head |= {f"{module}.{name}": tensor for name, tensor in found.items()}

    def _read_head_bias(self, shift: Tensor) -> dict[str, Tensor]:
        """The base's is added after the adapter's changes, so a saved one is a shift by the difference."""
        vocab = len(shift)
        if self._file.key(HEAD, "bias") or self._saves(HEAD) or vocab > self._model_config.vocab_size:
            base = self._base(HEAD, "bias")[:vocab]
            shift = shift + self._file.take(HEAD, "bias", (vocab,)) - F.pad(base, (0, vocab - len(base)))
        return {"shift": shift} if shift.any() else {}


def _modules(model_config: ModelConfig, linears: Iterable[str], tensors: Iterable[str]) -> dict[str, str]:
    """All the modules that an adapter may change, each under its path without wrappers."""
    in_layer = [*linears, *model_config.layer_norms.values()]
    if model_config.use_qk_norm:
        in_layer += QK_NORMS
    modules = [f"layers.{layer}.{name}" for layer in range(model_config.num_hidden_layers) for name in in_layer]
    if model_config.transformers_info:  # there, not every layer has every projection
        stored = {name.rpartition(".")[0] for name in tensors}
        modules = [module for module in modules if model_config.module_path(module) in stored]
    else:
        modules.append("norm")
    return {strip_wrappers(model_config.module_path(module)): module for module in (*EMBED_AND_HEAD, *modules)}
