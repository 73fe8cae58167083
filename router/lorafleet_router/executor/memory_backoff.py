"""Shrinks the memory budget when a shard runs out of memory, and gives the memory back later."""

import asyncio
import logging
import time

from lorafleet_router.config import format_size
from lorafleet_router.executor.warmup import Warmup
from lorafleet_router.scheduler.core import Scheduler

log = logging.getLogger(__name__)

# How much of the full budget, beside the weights, each level keeps. There is nothing below the last.
SHARES = (1, 0.8, 0.64, 0.5)
MAX_WAIT_FACTOR = 64  # the wait doubles each time that memory runs out again, up to this many --memory-retry-interval
BUSY_WAIT_FACTOR = 6  # a server that is never idle waits this many times as long, and then pauses its requests
IDLE_POLL_SECONDS = 0.5


class MemoryBackoff:
    """Chooses the budget of the next group of shards. Every level derives from the full budget, so none compounds."""

    def __init__(self, warmup: Warmup, retry_interval: float) -> None:
        self._warmup = warmup
        self._retry_interval = retry_interval
        self._level = 0  # an index into SHARES
        self._wait = retry_interval  # seconds that a group runs with less, before the full budget is tried again
        self._retried_at: float | None = None  # when the wait last ended

    def step_ran_out(self, scheduler: Scheduler, *, request_was_blamed: bool) -> None:
        """Shrinks the budget, but never so far that an open request would no longer fit."""
        if request_was_blamed and self._level:
            # Less memory did not stop that request from crashing the shards, so the budget was not at fault.
            self._restore()
        else:
            self._shrink(*_needs(scheduler))

    def warmup_ran_out(self, scheduler: Scheduler) -> None:
        """The budget cannot even be allocated, so it must shrink, if need be at the cost of the longest requests."""
        if not self._shrink(*_needs(scheduler)):
            self._shrink(context=0, pages=0)

    async def wait_for_retry(self, scheduler: Scheduler) -> None:
        """Returns when it is time to restart with the full budget. That is never, if the shards have it."""
        if not self._level:
            await asyncio.Future()
        began = time.monotonic()
        while True:
            wait = self._wait * BUSY_WAIT_FACTOR if scheduler.sequences else self._wait
            if time.monotonic() >= began + wait:
                return
            await asyncio.sleep(IDLE_POLL_SECONDS)

    def retry_full_budget(self) -> None:
        self._retried_at = time.monotonic()
        self._restore()

    def _restore(self) -> None:
        self._level = 0
        self._warmup.budget = self._warmup.full_budget
        log.info("The shards restart with their full memory budget")

    def _shrink(self, context: int, pages: int) -> bool:
        """Goes down a level, if there is one with room for a sequence of this length and an adapter of this size."""
        level = self._level + 1
        budget = self._warmup.smaller_budget(SHARES[level], context, pages) if level < len(SHARES) else None
        if budget is None:
            log.warning("Memory ran out, and the budget cannot shrink any further; lower --memory-limit")
            return False
        if not self._level:
            longest_wait = self._retry_interval * MAX_WAIT_FACTOR
            is_relapse = self._retried_at is not None and time.monotonic() - self._retried_at < longest_wait
            self._wait = min(2 * self._wait, longest_wait) if is_relapse else self._retry_interval
        self._level = level
        self._warmup.budget = budget
        log.warning(
            "Memory ran out, so the shards restart with %s less than their full budget, which is tried again "
            "after %g s (--memory-retry-interval). If this recurs, lower --memory-limit",
            format_size(self._warmup.withheld_bytes),
            self._wait,
        )
        return True


def _needs(scheduler: Scheduler) -> tuple[int, int]:
    """The longest context, and the most adapter pages, that an open sequence needs."""
    sequences = scheduler.sequences.values()
    context = max((sequence.max_length for sequence in sequences), default=0)
    pages = max((sequence.adapter.pages for sequence in sequences), default=0)
    return context, pages
