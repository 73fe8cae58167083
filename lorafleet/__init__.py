"""Serve thousands of LoRA adapters on one base model, behind one endpoint. These names are its Python client."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorafleet.client import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The client loads gRPC, which the commands must configure first or do not need."""
    if name[:1].isupper() and name in (client := import_module("lorafleet.client")).__all__:
        return getattr(client, name)
    raise AttributeError(f"module 'lorafleet' has no attribute {name!r}")
