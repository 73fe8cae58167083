"""Watches the stages that a request passes on its way to the scheduler. The supervisor watches the shards.

Each stage has a probe: a trivial job that takes the stage's real path, but waits behind no request and reads no adapter
source. So load does not fail it, and a stage that is stuck is noticed, and seen to recover, with no traffic at all.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from lorafleet_router.errors import last_line

log = logging.getLogger(__name__)
TICK_SECONDS = 2.0  # between probes. Time is counted in ticks, so a pause of the router itself blames no stage
STUCK_SECONDS = 20  # without a good probe, after which the server is unhealthy
DEAD_SECONDS = 300  # likewise, after which it is dead; a process that hangs has been replaced twice by then


@dataclass(kw_only=True)
class Stage:
    """A part that requests depend on, and how its latest probes went."""

    trouble: str  # what /health says while it is stuck
    probe: Callable[[], Awaitable[object]]  # hangs or raises if the stage cannot work
    slowest_job_seconds: float = 0  # the probe may have to wait this long for a job that runs
    failing_seconds: float = 0
    error: str = ""  # of the last probe, if that raised

    def reason_after(self, seconds: float) -> str | None:
        if self.failing_seconds < seconds + self.slowest_job_seconds:
            return None
        return f"{self.trouble}: {self.error}" if self.error else self.trouble


class HealthMonitor:
    """Probes the stages for as long as `run` runs."""

    def __init__(self, stages: Sequence[Stage], shards_are_down: Callable[[], object]) -> None:
        """No stage is blamed for the time in which the shards are down, since some stages need them."""
        self._stages = stages
        self._shards_are_down = shards_are_down

    @property
    def unhealthy_reason(self) -> str | None:
        return self._reason_after(STUCK_SECONDS)

    @property
    def dead_reason(self) -> str | None:
        return self._reason_after(DEAD_SECONDS)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for stage in self._stages:
                tasks.create_task(self._watch(stage, tasks))

    def _reason_after(self, seconds: float) -> str | None:
        return next(filter(None, (stage.reason_after(seconds) for stage in self._stages)), None)

    async def _watch(self, stage: Stage, tasks: asyncio.TaskGroup) -> None:
        probe = tasks.create_task(_passes(stage))
        while True:
            await asyncio.sleep(TICK_SECONDS)
            was_stuck = stage.reason_after(STUCK_SECONDS)
            if (probe.done() and probe.result()) or self._shards_are_down():
                stage.failing_seconds = 0
            else:
                stage.failing_seconds += TICK_SECONDS
            is_stuck = stage.reason_after(STUCK_SECONDS)
            if is_stuck and not was_stuck:
                log.error("The server is unhealthy, since %s", is_stuck)
            elif was_stuck and not is_stuck:
                log.info("Recovered from this trouble: %s", stage.trouble)
            if probe.done():
                probe = tasks.create_task(_passes(stage))


async def _passes(stage: Stage) -> bool:
    try:
        await stage.probe()
    except Exception as error:  # whatever it is, requests would meet it too
        stage.error = last_line(error)[:300] or repr(error)
        return False
    stage.error = ""
    return True
