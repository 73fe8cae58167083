"""A fault is on while a file of its name exists in $FAULTS."""

import os
import time
from pathlib import Path

FAULTS = Path(os.environ["FAULTS"])
POISON = 7777  # a seed


def on(name):
    return (FAULTS / name).exists()


def once(name):
    return on(name) and not (FAULTS / name).unlink()


def hold(name):
    while on(name):
        time.sleep(0.01)


def before(owner, name):
    def plant(fault):
        original = getattr(owner, name)

        def wrapper(*arguments, **options):
            fault(*arguments)
            return original(*arguments, **options)

        setattr(owner, name, wrapper)

    return plant
