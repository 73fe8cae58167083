"""Plants faults in a real server's processes. A fault is on while a file of its name exists in $FAULTS."""

import os
import sys
import time
from dataclasses import replace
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


def plant_in_shard():
    if on("cannot-start"):
        os._exit(3)
    import torch

    from lorafleet_shard import probe, self_check
    from lorafleet_shard.adapters.pool import Pool
    from lorafleet_shard.runner import Runner

    @before(probe, "rehearse")
    def _(runner):
        hold("slow-start")
        if on("broken-warm-up"):
            raise ZeroDivisionError("a planted bug")
        if once("warm-up-out-of-memory"):
            torch.empty(1 << 60, dtype=torch.uint8)

    @before(self_check, "run")
    def _(runner, network):
        if on("failed-self-check"):
            raise self_check.verdict.failure("a planted difference", runner.memory.device)

    @before(Runner, "launch")
    def _(runner, step):
        if not step.rows:
            return
        if any(start.sampling.seed == POISON for start in step.starts):
            os._exit(4)
        if once("step-out-of-memory"):
            torch.empty(1 << 60, dtype=torch.uint8)
        if once("noise"):
            for descriptor in (1, 2):
                os.write(descriptor, b"\xff\xfe noise\n" * 100_000)
        hold("hung-step")
        if on("slow-steps"):
            time.sleep(0.01)

    @before(Pool, "_copy")
    def _(pool, load, path):
        hold("hung-load")
        if once("failed-load") or once(f"failed-load-{pool._shard}"):
            raise OSError("a planted read error")


def plant_in_loader():
    from lorafleet_shard.adapters.loader import Loader
    from lorafleet_shard.adapters.sources import folders

    def look(folder, original=folders._look):
        snapshot = original(folder)

        def read(name):
            if name == "adapter_config.json":
                with (FAULTS / "reads").open("a") as reads:
                    print(folder.name, file=reads)
                hold(f"hung-read-{folder.name}")
            return snapshot.read(name)

        return replace(snapshot, read=read)

    folders._look = look

    @before(Loader, "ReleaseAdapter")
    def _(loader, request, context):
        if once("hung-release"):
            time.sleep(3600)


def plant_in_router():
    from lorafleet_router import supervisor
    from lorafleet_router.scheduler.core import Scheduler

    supervisor.LONGEST_DELAY = 0.5
    if on("short-deadlines"):
        from lorafleet_router import shards

        shards.LEAST_LOAD_SECONDS, supervisor.ADAPTER_CALL_SECONDS = 0, 15

    @before(Scheduler, "step_done")
    def _(scheduler, result):
        if on("broken-scheduler"):
            raise ZeroDivisionError("a planted bug")


if "serve" in sys.orig_argv:
    plant_in_router()
elif "loader" in sys.orig_argv:
    plant_in_loader()
elif "shard" in sys.orig_argv:
    plant_in_shard()
