"""The faults that can be planted in the router."""

import os

from fault_switches import before, hold, on, override


def plant_in_router():
    from lorafleet_router.api.http import bodies
    from lorafleet_router.engine import health
    from lorafleet_router.executor import executor, step_stream, supervisor
    from lorafleet_router.scheduler.core import Scheduler
    from lorafleet_router.text.tokenizer import Tokenizer

    override(supervisor, "MAX_DELAY_SECONDS", 0.5)
    override(bodies, "PROGRESS_SECONDS", 1)
    if on("short-deadlines"):
        override(step_stream, "MIN_LOAD_TIMEOUT_SECONDS", 0)

    # Only the calls that are meant to hang get a short deadline. Others may have to wait for a loader to start.
    usual_call_seconds = executor.CALL_SECONDS

    @before(executor.Executor, "prepare_adapter")
    def _(*arguments):
        override(executor, "CALL_SECONDS", 4 if on("hung-read-never") else usual_call_seconds)

    @before(executor.Executor, "release_adapter")
    def _(*arguments):
        override(executor, "CALL_SECONDS", 4 if on("hung-read-never") or on("hung-release") else usual_call_seconds)

    @before(health.HealthMonitor, "_reason_after")
    def _(monitor, seconds):
        impatient = on("impatient-health")
        override(health, "TICK_SECONDS", 0.1 if on("short-deadlines") else 2)
        override(health, "STUCK_SECONDS", 0.5 if impatient else 60)
        override(health, "DEAD_SECONDS", 1.5 if impatient else 300)

    @before(Tokenizer, "encode")
    def _(tokenizer, *arguments):
        hold("hung-tokenizer")

    @before(Scheduler, "step_done")
    def _(scheduler, result):
        if on("broken-scheduler"):
            raise ZeroDivisionError("a planted bug")


def plant_in_worker(name):
    """For a template worker or a grammar's trial, which then ends as it starts."""
    if on(f"broken-{name}"):
        os._exit(1)
