"""Serve thousands of LoRA adapters on one base model, behind one endpoint. These names are its Python client."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorafleet.client import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Imports the client on first use: it loads gRPC, which the commands must configure first or do not need."""
    if name[:1].isupper():  # any other name is a submodule that Python is looking for, or a mistake
        client = import_module("lorafleet.client")
        if name in client.__all__:
            return getattr(client, name)
    raise AttributeError(f"module 'lorafleet' has no attribute {name!r}")
