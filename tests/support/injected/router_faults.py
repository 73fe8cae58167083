"""The faults that can be planted in the router."""

from fault_switches import before, on, override


def plant_in_router():
    from lorafleet_router.executor import executor, step_stream, supervisor
    from lorafleet_router.scheduler.core import Scheduler

    override(supervisor, "MAX_DELAY_SECONDS", 0.5)
    if on("short-deadlines"):
        override(step_stream, "MIN_LOAD_TIMEOUT_SECONDS", 0)
        override(executor, "CALL_SECONDS", 15)

    @before(Scheduler, "step_done")
    def _(scheduler, result):
        if on("broken-scheduler"):
            raise ZeroDivisionError("a planted bug")
