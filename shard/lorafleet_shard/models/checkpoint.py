"""Reads parts of a model's tensors from its safetensors files, or makes random ones."""

import re
import sys
import zlib
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorafleet_shard.config.files import weight_files
from lorafleet_shard.config.model import ModelConfig, WeightSlice
from lorafleet_shard.config.modules import strip_wrappers
from lorafleet_shard.config.tensors import gated_norms, is_norm_weight, unused_prefixes, with_stored_experts
from lorafleet_shard.errors import ModelError
from lorafleet_shard.kernels import LinearMethod, Matmul
from lorafleet_shard.models.linear import ConcatenatedMatmul, fused_matmul
from lorafleet_shard.quantization.formats import QuantizedReader, StoredTensors, open_matrix, quantize
from lorafleet_shard.quantization.weight import QuantizedWeight

HEAD_WEIGHT = "lm_head.weight"
EMBEDDING_WEIGHT = "model.embed_tokens.weight"
# Scales for quantising activations and the KV cache. They are ignored, since both stay in the model's dtype here.
ACTIVATION_SCALES = re.compile(r".*\.((input|output|activation|q|k|v|kv|prob)_(scale|zero_point)|input_scale_ub)")


class Checkpoint:
    """A model's weights on disk. They go by the names in `tensors.tensor_shapes`, whatever prefix the files add."""

    def __init__(
        self,
        folder: Path | None,
        model_config: ModelConfig,
        device: torch.device,
        dtype: torch.dtype,
        self_check: bool = True,
    ) -> None:
        """Checks every name and shape at once, so that a wrong checkpoint fails before anything is loaded.

        With no folder the weights are random, but the same at every start, so that answers continue after a restart.
        """
        self.mixes_formats = False  # whether any `matmul` so far has joined matrices of different formats
        self._folder = folder
        self._model_config = model_config
        self.device = device
        self._dtype = dtype
        self._self_check = self_check
        self._quant_config = model_config.quant_config
        self._locations: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its key there
        shapes = None if folder is None else self._index(folder)
        self._sorted_names = sorted(self._locations)
        self._expected = with_stored_experts(model_config, shapes)
        # Transformers renames and joins some tensors as it loads, and checks them itself.
        if shapes is not None and not model_config.transformers_info:
            self._check(shapes)

    def expects(self, name: str) -> bool:
        """Whether the model is read from a tensor of this name, which may be quantised."""
        return name in self._expected

    def to_device(self, stored: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A contiguous copy, in the model's dtype unless another is given."""
        return stored.to(self.device, dtype or self._dtype, copy=True, memory_format=torch.contiguous_format)

    def tensor(self, name: str, *ranges: range, exact: bool = False, dtype: torch.dtype | None = None) -> Tensor:
        """A copy on the device of these rows and columns of a tensor, or of all.

        A quantised matrix is dequantised. Unless `exact`, its values are rounded as PEFT's are for DoRA's norms.
        """
        if reader := self._quantized_reader(name):
            whole = [range(size) for size in self._expected[name]]
            rows, columns = [*ranges, *whole[len(ranges) :]]
            if exact:
                reader = replace(reader, rounding=torch.float32)
            return reader.dense(rows, columns, dtype or self._dtype)
        stored = self.stored(name, *ranges) if self._folder else self._random(name)[_slices(ranges)]
        return self.to_device(stored, dtype)

    def matrix(self, name: str, rows: range, columns: range) -> QuantizedWeight | Tensor:
        """As `tensor`, but a quantised matrix stays quantised."""
        reader = self._quantized_reader(name)
        return reader.quantized(rows, columns) if reader else self.tensor(name, rows, columns)

    def matmul(self, slices: Sequence[WeightSlice], bias: Tensor | None, linear_method: LinearMethod) -> Matmul:
        """One matmul whose outputs are the slices' outputs, concatenated. Quantised weights stay quantised."""
        matrices = [self.matrix(f"{module}.weight", rows, columns) for module, rows, columns in slices]
        matmul = fused_matmul(matrices, bias, linear_method, self._dtype, checked=self._self_check)
        self.mixes_formats |= isinstance(matmul, ConcatenatedMatmul)
        return matmul

    def __contains__(self, name: str) -> bool:
        return strip_wrappers(name) in self._locations

    def _quantized_reader(self, name: str, used: set[str] | None = None) -> QuantizedReader | None:
        """A reader for a weight that is quantised, in the checkpoint or by --quantize. None for any other tensor.

        The names of the tensors that make it up, such as its codes and scales, are added to `used`.
        """
        module = name.removesuffix(".weight")
        shape = self._expected.get(name, ())
        if self._quant_config is None or len(shape) != 2 or module == name:
            return None
        if self._folder is None:
            if (scheme := self._quant_config.scheme(module)) is None:
                return None
            random = StoredTensors(module, {"weight": self._random(name)}, shape, self.device)
            return quantize(random, scheme)
        prefix = f"{strip_wrappers(module)}."
        # A model with experts has tens of thousands of tensors, so the module's own are found by bisection.
        first, stop = (bisect_left(self._sorted_names, bound) for bound in (prefix, prefix + chr(sys.maxunicode)))
        tensors = {key.removeprefix(prefix): self.stored(key) for key in self._sorted_names[first:stop]}
        stored = StoredTensors(module, tensors, shape, self.device)
        reader = open_matrix(stored, self._quant_config)
        if used is not None:
            used.update(f"{module}.{key}" for key in stored.used)
        return reader

    def stored(self, name: str, *ranges: range) -> Tensor:
        """The tensor as the file holds it, mapped into memory."""
        path, key = self._locations[strip_wrappers(name)]
        # Opened for each tensor, so that the pages of the mapping do not pile up in this process.
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
            return tensor[_slices(ranges)]

    def _random(self, name: str) -> Tensor:
        """A dummy weight, seeded by its name and scaled so that activations keep their size."""
        tensor = torch.empty(self._expected[name], device=self.device, dtype=self._dtype)
        if is_norm_weight(name):
            is_gated = strip_wrappers(name).removesuffix(".weight") in gated_norms(self._model_config).values()
            return tensor.fill_(1 if is_gated else 1 - self._model_config.norm_weight_offset)
        if name.endswith("layer_scalar"):
            return tensor.fill_(1)
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        return tensor.normal_(std=tensor.shape[-1] ** -0.5, generator=generator)

    def _index(self, folder: Path) -> dict[str, tuple[int, ...]]:
        """Reads the files' headers, notes where each tensor lies, and returns the shapes by name."""
        shapes = {}
        unused = unused_prefixes(self._model_config)
        renamed = dict(self._model_config.renamed_modules)
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        name = ".".join(renamed.get(part, part) for part in strip_wrappers(key).split("."))
                        if not name.startswith(unused):
                            self._locations[name] = path, key
                            shapes[self._model_config.module_path(name)] = tuple(file.get_slice(key).get_shape())
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot read {path}: {error}") from None
        embedding = self._model_config.module_path(strip_wrappers(EMBEDDING_WEIGHT))
        # A tied embedding may be stored under the head's name.
        if self._model_config.tie_word_embeddings and embedding not in self and HEAD_WEIGHT in self:
            self._locations[strip_wrappers(embedding)] = self._locations[HEAD_WEIGHT]
            shapes[embedding] = shapes[self._model_config.module_path(HEAD_WEIGHT)]
        return shapes

    def _check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Refuses a tensor that is missing, has the wrong shape or would go unused, since answers would be wrong."""
        folder = self._folder
        used = set(self._expected)
        for name, shape in self._expected.items():
            if not self._quantized_reader(name, used) and shapes.get(name) != shape:
                found = f"has shape {shapes[name]}" if name in shapes else "is missing"
                raise ModelError(f"{name} {found} in {folder}; config.json calls for shape {shape}")
        unused = {name for name in shapes.keys() - used if not name.endswith("rotary_emb.inv_freq")}
        if self._model_config.quantization_config:  # AutoGPTQ gives every layer a bias, if only of zeros
            unused -= {name for name in unused if name.endswith(".bias") and not self.stored(name).any()}
            unused -= {name for name in unused if ACTIVATION_SCALES.fullmatch(name)}
        if HEAD_WEIGHT in unused and not torch.equal(self.stored(HEAD_WEIGHT), self.stored(EMBEDDING_WEIGHT)):
            raise ModelError(f"{HEAD_WEIGHT} differs from the embedding in {folder}; set tie_word_embeddings to false")
        if unused := unused - {HEAD_WEIGHT}:
            family = self._model_config.model_type
            raise ModelError(f"{folder} has {len(unused)} tensors that {family} does not use, such as {min(unused)}")


def _slices(ranges: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(indices.start, indices.stop) for indices in ranges)
