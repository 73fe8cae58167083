"""Reads a model's tensors from its safetensors files, or makes random ones."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorafleet_shard.errors import ModelError
from lorafleet_shard.models.description import Description

Reader = Callable[[str], Tensor]
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def open_checkpoint(folder: Path, model: Description, device: torch.device, dtype: torch.dtype) -> Reader:
    """Checks every name and shape at once, so that a wrong checkpoint fails before anything is loaded."""
    files, shapes = {}, {}
    for path in _files(folder):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    files[name], shapes[name] = path, tuple(file.get_slice(name).get_shape())
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {path}: {error}") from None

    def stored(name: str) -> Tensor:
        # Opened for each tensor, so that the pages of the mapping do not pile up in this process.
        with safe_open(files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor

    expected = model.tensors()
    for name, shape in expected.items():
        if shapes.get(name) != shape:
            found = f"has shape {shapes[name]}" if name in shapes else "is missing"
            raise ModelError(f"{name} {found} in {folder}; config.json calls for shape {shape}")
    unused = {name for name in shapes.keys() - expected if not name.endswith("rotary_emb.inv_freq")}
    if HEAD in unused and not torch.equal(stored(HEAD), stored(EMBEDDING)):
        raise ModelError(f"{HEAD} differs from the embedding in {folder}; set tie_word_embeddings to false")
    if unused := unused - {HEAD}:
        raise ModelError(f"{folder} has {len(unused)} tensors that {model.family} does not use, such as {min(unused)}")
    return lambda name: stored(name).to(device, dtype, copy=True)


def random_checkpoint(model: Description, device: torch.device, dtype: torch.dtype) -> Reader:
    """The same weights at every start, so that a restarted shard continues the same answers."""
    shapes, generator = model.tensors(), torch.Generator(device).manual_seed(0)

    def read(name: str) -> Tensor:
        tensor = torch.empty(shapes[name], device=device, dtype=dtype)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        return tensor.normal_(std=tensor.shape[-1] ** -0.5, generator=generator)

    return read


def _files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise ModelError(
            f"{folder} has neither {single.name} nor {index.name}; "
            "save the model as safetensors, or pass --load-format dummy for random weights"
        )
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, KeyError) as error:
        raise ModelError(f"cannot read {index}: {error!r}") from None
