"""Reduces every PEFT variant to the few things that kernels know, which `LoRAWeights` lists."""

from collections.abc import Callable, Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafleet_proto import MAX_ADDED_TOKENS, MAX_RANK
from lorafleet_shard.config.model import EMBEDDING, HEAD, JOINED, ModelConfig, strip_wrappers
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.kernels import expand_to_qkv
from lorafleet_shard.loader.peft_config import read_config
from lorafleet_shard.loader.peft_file import PeftFile
from lorafleet_shard.loader.sources import CONFIG
from lorafleet_shard.lora.weights import LoRALayerWeights, LoRAWeights
from lorafleet_shard.models.checkpoint import Checkpoint

ENDS = (EMBEDDING, HEAD)
ROWS = "token_adapter.trainable_tokens_delta"
NORM_ROWS = 4096  # DoRA's norms are taken over this many rows of a weight at a time


class PeftAdapter:
    def __init__(self, files: Mapping[str, bytes], model_config: ModelConfig, base: Callable[[], Checkpoint]) -> None:
        """`base` gives the base model's tensors in float32; plain LoRA needs none."""
        self._model_config = model_config
        self._checkpoint = base
        self._stored = model_config.tensors()
        linears = {name: range(i, i + 1) for i, name in enumerate(model_config.projections)} | (
            {} if model_config.transformers_info else JOINED
        )
        self._config = read_config(files[CONFIG])
        self._file = PeftFile(files, _modules(model_config, linears, self._stored))
        if self._config.use_qalora and model_config.quantization_config.get("quant_method") == "gptq":
            raise AdapterError("adapter_config.json switches on use_qalora, which is not supported; train a plain LoRA")
        self.default_scaling = self._config.default_scaling
        self.base_name = ascii(self._config.base_model_name_or_path).strip("'")[:200]
        self.invocation = self._config.alora_invocation_tokens
        self.lora_weights = LoRAWeights(model_config.vocab)
        self._choices: list[object] = []  # all that the config has decided
        for layer in range(model_config.layers):
            for name, parts in linears.items():
                self._read_projection(layer, name, parts)
            for which, name in model_config.layer_norms.items():
                self._read_norm([f"layers.{layer}.{name}"], model_config.norm_affine_id(layer, which))
            if model_config.qk_norm:
                self._read_norm(
                    [f"layers.{layer}.self_attn.{x}_norm" for x in "qk"], model_config.norm_affine_id(layer, 2)
                )
        if not model_config.transformers_info:
            self._read_norm(["norm"], model_config.norm_affine_id(model_config.layers, 0))
        self._read_ends()
        self._file.check_all_taken()
        if self.invocation and any(
            name.startswith("embed_tokens") or "ids" in name for name in self.lora_weights.embed_and_head
        ):
            raise AdapterError("alora_invocation_tokens is not supported together with a changed embedding table")

    def digest(self, text: object) -> str:
        return self._file.digest((self._choices, self.invocation, text))

    def _saves(self, module: str) -> bool:
        return self._config.saves(self._model_config.path(module))

    def _base(self, module: str, kind: str) -> Tensor:
        return self._base_part(f"{self._model_config.path(module)}.{kind}")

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
        first = layer * len(model_config.projections)
        outputs = [model_config.shapes[part][1] for part in parts]
        size = sum(outputs)
        fused = next(fused for fused in model_config.fused if parts.start in fused)

        def base(kind: str) -> Tensor:
            if model_config.transformers_info and model_config.transformers_info.transposed:
                return self._base(module, kind).t()
            cuts = [model_config.cut(layer, part) for part in parts]
            return torch.cat([self._base_part(f"{cut.module}.{kind}", cut.rows) for cut in cuts])

        if lora := self._read_lora(module, layer, model_config.shapes[parts.start][0], size):
            update = lora[0]
            for part, b in zip(parts, update.lora_b.split(outputs), strict=True):
                own = LoRALayerWeights(update.lora_a, b, update.scaling)
                if self.lora_weights.loras.setdefault(first + part, own) is not own:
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
        if (
            f"{model_config.cut(layer, parts.start).module}.bias" in self._stored
        ):  # part of y, but DoRA does not scale it
            trained = self._config.bias != "none" and self._file.key(module, "bias")
            if trained:
                shift = shift + self._file.take(module, "bias", (size,)) - base("bias")
            if gain.any():
                shift = shift - gain * base("bias")
        if gain.any() or shift.any():
            before, whole = (
                sum(model_config.shapes[p][1] for p in range(fused.start, end)) for end in (parts.start, fused.stop)
            )
            affine = self.lora_weights.affines.setdefault(first + fused.start, torch.zeros(2, whole))
            affine[:, before : before + size] += torch.stack([gain, shift])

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
        shares = module == "lm_head" and self._model_config.tied and config.ensure_weight_tying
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
        usual = self._model_config.path(module)
        for path in (saved, usual) if "model." in saved else (usual, saved):
            if self._config.targets(path, layer) or (module in ENDS and self._config.ensure_weight_tying):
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

    def _read_norm(self, modules: list[str], affine_id: int) -> None:
        """One norm, or the query's and the key's, whose site spans all heads of the fused projection."""
        model_config = self._model_config
        config = self._config
        saved = [
            m
            for m in modules
            if self._saves(m) or (config.may_save(model_config.path(m)) and self._file.key(m, "weight"))
        ]
        if not saved:
            return
        size = model_config.hidden if len(modules) == 1 else model_config.head_size
        gains = [
            self._file.take(m, "weight", (size,), "modules_to_save") - self._base(m, "weight")
            if m in saved
            else torch.zeros(size)
            for m in modules
        ]
        gain = gains[0] if len(modules) == 1 else expand_to_qkv(torch.stack(gains), model_config, value=0)
        self.lora_weights.affines[affine_id] = F.pad(gain[None], (0, 0, 0, 1))

    def _read_ends(self) -> None:
        model_config = self._model_config
        file = self._file
        config = self._config
        if not (file.saved_paths.keys() & ENDS or config.trainable_token_indices or any(map(self._saves, ENDS))):
            return
        # Beside its own copies, a file may hold the tables that the base had in training, which PEFT loads over
        # the base's. A tied model has one of those for both ends.
        tying = model_config.tied and config.ensure_weight_tying and any(map(self._saves, ENDS))
        copies = {module: self._read_table(module, "weight") for module in ENDS if tying or self._saves(module)}
        roles = [
            (module, role) for module in ENDS for role in ("weight", "base_layer.weight") if file.key(module, role)
        ]
        under = {
            module: self._read_table(module, role) for module, role in roles if role != "weight" or module not in copies
        }
        if model_config.tied and under:
            under = dict.fromkeys(ENDS, list(under.values())[-1])
        tables = {module: (under | copies).get(module) for module in ENDS}
        self._choices.append(list(copies))
        sizes = {len(table) for table in tables.values() if table is not None}
        sizes |= {file.size("lm_head", "lora_B.weight", 0), file.size("embed_tokens", "lora_embedding_A", -1)} - {0}
        vocab = self.lora_weights.vocab = max(sizes, default=model_config.vocab)
        if len(sizes) > 1 or not 1 <= vocab <= model_config.vocab + MAX_ADDED_TOKENS:
            raise AdapterError(
                f"its embedding and head have {' and '.join(f'{size:,}' for size in sorted(sizes))} rows; "
                f"both must have the same number, at most {MAX_ADDED_TOKENS:,} above the base's {model_config.vocab:,}"
            )
        if vocab > model_config.vocab and (missing := [module for module in ENDS if tables[module] is None]):
            raise AdapterError(
                f"it adds {vocab - model_config.vocab} tokens, but has no rows for them in {' or '.join(missing)}; "
                "train with embed_tokens and lm_head in modules_to_save"
            )
        trained = {module: self._read_trained_rows(module) for module in ENDS}
        if model_config.tied and trained["embed_tokens"] and not trained["lm_head"] and "lm_head" not in copies:
            trained["lm_head"] = trained["embed_tokens"]
        for module in ENDS:
            self._read_end(module, tables[module], trained[module])

    def _read_table(self, module: str, role: str) -> Tensor:
        why = "this model" if self._file.key(module, role) else "modules_to_save"
        return self._file.take(module, role, (self._file.size(module, role, 0), self._model_config.hidden), why)

    def _read_trained_rows(self, module: str) -> tuple[list[int], Tensor] | None:
        """Despite their name, these replace rows."""
        ids = self._config.trained_tokens(self._model_config.path(module), module == EMBEDDING)
        if not ids and self._model_config.tied and self._file.key(module, ROWS):
            ids = self._config.trained_tokens(self._model_config.path(EMBEDDING), True)
        if not ids or (module == "lm_head" and self._model_config.tied and not self._file.key(module, ROWS)):
            return None
        if len(set(ids)) < len(ids) or not 0 <= min(ids) <= max(ids) < self.lora_weights.vocab:
            raise AdapterError(f"trainable_token_indices must be distinct, and below {self.lora_weights.vocab:,}")
        self._choices.append(ids)
        return ids, self._file.take(module, ROWS, (len(ids), self._model_config.hidden), "trainable_token_indices")

    def _read_end(self, module: str, table: Tensor | None, trained: tuple[list[int], Tensor] | None) -> None:
        model_config = self._model_config
        vocab = self.lora_weights.vocab
        found = {}
        sides = (vocab, model_config.hidden) if module == "embed_tokens" else (model_config.hidden, vocab)
        lora = self._read_lora(module, None, *sides)
        dora = lora and self._config.use_dora
        if table is not None or trained or dora:
            base = self._base(EMBEDDING if model_config.tied else module, "weight")[:vocab]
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
        if module == HEAD and f"{model_config.path(HEAD)}.bias" in self._stored:
            found |= self._read_head_bias(found.get("shift", torch.zeros(vocab)))
        self.lora_weights.embed_and_head |= {f"{module}.{name}": tensor for name, tensor in found.items()}

    def _read_head_bias(self, shift: Tensor) -> dict[str, Tensor]:
        """The base's is added after the adapter's changes, so a saved one is a shift by the difference."""
        vocab = len(shift)
        if self._file.key(HEAD, "bias") or self._saves(HEAD) or vocab > self._model_config.vocab:
            base = self._base(HEAD, "bias")[:vocab]
            shift = shift + self._file.take(HEAD, "bias", (vocab,)) - F.pad(base, (0, vocab - len(base)))
        return {"shift": shift} if shift.any() else {}


def _modules(model_config: ModelConfig, linears: Iterable[str], tensors: Iterable[str]) -> dict[str, str]:
    """All that an adapter may change, by its unwrapped path."""
    stored = {name.rpartition(".")[0] for name in tensors}
    inner = [
        *linears,
        *model_config.layer_norms.values(),
        *(f"self_attn.{x}_norm" for x in "qk" if model_config.qk_norm),
    ]
    modules = [f"layers.{layer}.{name}" for layer in range(model_config.layers) for name in inner]
    # In a surveyed model, layers may differ.
    modules = (
        [module for module in modules if model_config.path(module) in stored]
        if model_config.transformers_info
        else [*modules, "norm"]
    )
    return {strip_wrappers(model_config.path(module)): module for module in (*ENDS, *modules)}
