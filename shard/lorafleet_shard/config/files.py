"""A model's files: its config, which ones hold its weights, and digests that tell two models apart."""

import hashlib
import json
from pathlib import Path
from typing import Any

from lorafleet_shard.errors import ModelError

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"  # lists the files of a checkpoint that has several
SAMPLE_BYTES = 4096  # how much of each tensor `weights_digest` reads
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise ModelError(f"{path} has no model_type")
    return config


def has_weights(folder: Path) -> bool:
    """Whether every file of weights is there. An index alone proves nothing: a copy of the JSON files has it too."""
    if not (folder / SINGLE_FILE).exists() and not (folder / INDEX).exists():
        return False
    return all(path.exists() for path in weight_files(folder))


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that make up the checkpoint. Those that an index names may not exist."""
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (index := folder / INDEX).exists():
        raise ModelError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX}; "
            "save the model as safetensors, or pass --load-format dummy for random weights"
        )
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return [folder / name for name in sorted(set(weight_map.values()))]
    except (OSError, ValueError, KeyError) as error:
        raise ModelError(f"cannot read {index}: {error!r}") from None


def config_digest(folder: Path) -> str:
    """A SHA-256 of config.json, apart from the field that says where the model was loaded from."""
    config = {name: value for name, value in read_config(folder).items() if name != "_name_or_path"}
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()


def weights_digest(folder: Path) -> str:
    """A SHA-256 of a sample from the middle of each tensor, or "" if a file is missing.

    Any fine-tuning changes the samples, and they take far less time to read than the whole checkpoint.
    """
    if not has_weights(folder):
        return ""
    samples = {}
    for path in weight_files(folder):
        try:
            with path.open("rb") as file:
                header_bytes = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(header_bytes, MAX_HEADER_BYTES)))
                data_start = file.tell()
                for name in header.keys() - {"__metadata__"}:
                    start, end = header[name]["data_offsets"]
                    size = min(SAMPLE_BYTES, end - start)
                    file.seek(data_start + (start + end - size) // 2)
                    samples[name] = hashlib.sha256(file.read(size)).hexdigest()
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"cannot read {path}: {error}") from None
    return hashlib.sha256(repr(sorted(samples.items())).encode()).hexdigest()
