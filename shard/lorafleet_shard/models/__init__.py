"""One decoder, and the torch-free descriptions that turn it into each family. Other models run in their own class."""

from dataclasses import replace
from pathlib import Path

from lorafleet_shard.errors import ModelError
from lorafleet_shard.models.description import Description
from lorafleet_shard.models.families import FAMILIES
from lorafleet_shard.models.files import read_config


def describe(folder: Path, quantize: str = "") -> Description:
    config = read_config(folder)
    family, quantised = config["model_type"], config.get("quantization_config") or {}
    if family in FAMILIES:
        return replace(FAMILIES[family](config), quantization_config=quantised, quantize=quantize)
    if quantised or quantize:
        raise ModelError(f"model_type {family!r} cannot be served quantised; these can: {', '.join(FAMILIES)}")
    from lorafleet_shard.models.survey import survey  # loads torch and Transformers

    return survey(config)
