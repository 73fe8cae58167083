"""A model's files: its config, which ones hold its weights, and digests that tell two models apart."""

import hashlib
import json
from pathlib import Path
from typing import Any

from lorafleet_shard.errors import ModelError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SAMPLE_BYTES = 4096
LONGEST_HEADER = 100_000_000  # safetensors' own limit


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
    """All of them: whoever copies only a model's JSON files gets the index too."""
    return any((folder / name).exists() for name in (SINGLE, INDEX)) and all(map(Path.exists, weight_files(folder)))


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (index := folder / INDEX).exists():
        raise ModelError(
            f"{folder} has neither {SINGLE} nor {INDEX}; "
            "save the model as safetensors, or pass --load-format dummy for random weights"
        )
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, KeyError) as error:
        raise ModelError(f"cannot read {index}: {error!r}") from None


def config_digest(folder: Path) -> str:
    config = {name: value for name, value in read_config(folder).items() if name != "_name_or_path"}
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()


def weights_digest(folder: Path) -> str:
    """Of a sample from the middle of each tensor, which any fine-tuning changes. Empty if a file is missing."""
    if not has_weights(folder):
        return ""
    samples = {}
    for path in weight_files(folder):
        try:
            with path.open("rb") as file:
                header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), LONGEST_HEADER)))
                data = file.tell()
                for name in header.keys() - {"__metadata__"}:
                    start, end = header[name]["data_offsets"]
                    size = min(SAMPLE_BYTES, end - start)
                    file.seek(data + (start + end - size) // 2)
                    samples[name] = hashlib.sha256(file.read(size)).hexdigest()
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"cannot read {path}: {error}") from None
    return hashlib.sha256(repr(sorted(samples.items())).encode()).hexdigest()
