"""The faults that can be planted in the router."""

from fault_switches import before, on


def plant_in_router():
    from lorafleet_router.executor import executor, step_stream, supervisor
    from lorafleet_router.scheduler.core import Scheduler

    supervisor.LONGEST_DELAY = 0.5
    if on("short-deadlines"):
        step_stream.MIN_LOAD_TIMEOUT_SECONDS = 0
        executor.CALL_SECONDS = 15

    @before(Scheduler, "step_done")
    def _(scheduler, result):
        if on("broken-scheduler"):
            raise ZeroDivisionError("a planted bug")
