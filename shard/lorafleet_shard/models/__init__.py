"""One decoder, and the torch-free descriptions that turn it into each family. Other models run in their own class."""

from dataclasses import replace
from pathlib import Path

from lorafleet_shard.errors import ModelError
from lorafleet_shard.models.description import Description
from lorafleet_shard.models.families import FAMILIES
from lorafleet_shard.models.files import read_config


def describe(folder: Path, quantize: str = "") -> Description:
    config = read_config(folder)
    if config["model_type"] not in FAMILIES:
        raise ModelError(f"model_type {config['model_type']!r} is not supported; these are: {', '.join(FAMILIES)}")
    model = FAMILIES[config["model_type"]](config)
    return replace(model, quantization_config=config.get("quantization_config") or {}, quantize=quantize)
