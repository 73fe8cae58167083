"""The switches of planted faults. A fault is on while a file of its name exists in the folder $FAULTS."""

import os
import time
from pathlib import Path

FAULTS = Path(os.environ["FAULTS"])
POISON = 7777  # a request with this seed crashes the shard


def on(name):
    return (FAULTS / name).exists()


def once(name):
    """Whether the fault is on. If it is, this switches it off."""
    if not on(name):
        return False
    (FAULTS / name).unlink()
    return True


def hold(name):
    """Blocks for as long as the fault is on."""
    while on(name):
        time.sleep(0.01)


def override(module, name, value):
    """Changes a constant. A plain assignment would go unnoticed once the constant has been renamed."""
    assert hasattr(module, name), f"{module.__name__} has no {name}"
    setattr(module, name, value)


def before(owner, name):
    """A decorator: the function runs before each call of `owner.name`, with the same positional arguments."""

    def plant(fault):
        original = getattr(owner, name)

        def wrapper(*arguments, **options):
            fault(*arguments)
            return original(*arguments, **options)

        setattr(owner, name, wrapper)

    return plant
