"""Starts a group of shards, watches it, and replaces it with a new one whenever a shard fails."""

import asyncio
import logging
import time
from collections.abc import Callable

import grpc
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt

from lorafleet_router.errors import RequestError, ShardError, StartError, last_line
from lorafleet_router.executor.group import ShardGroup
from lorafleet_router.executor.memory_backoff import MemoryBackoff
from lorafleet_router.executor.nodes import Nodes
from lorafleet_router.executor.step_loop import Blame, StepLoop
from lorafleet_router.executor.warmup import Warmup, WarmupOutOfMemory

log = logging.getLogger(__name__)

FIRST_START_SECONDS = 3600  # for each call of the first warm-up; the largest models load slowly from network disks
MIN_RESTART_SECONDS = 120  # for each call of a later one, which otherwise gets five times what the first warm-up took
MEMORY_ATTEMPTS = 4  # warm-ups that may run out of memory, each with a smaller budget
FAILED_STARTS_UNTIL_DEAD = 3  # in a row; open requests then fail, and so does the liveness probe
STEADY_SECONDS = 60  # a group that lasted this long is replaced without delay
# The exponential back-off between restarts.
FIRST_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 10


class Supervisor:
    """Keeps one `ShardGroup` running. The group is up, or restarting, or dead: no restart has helped so far."""

    def __init__(self, nodes: Nodes, warmup: Warmup, memory_retry_interval: float) -> None:
        self.restarts = 0
        self.dead_reason: str | None = None  # why only a restart of the whole server can help
        self._nodes = nodes
        self._warmup = warmup
        self._memory = MemoryBackoff(warmup, memory_retry_interval)
        self._group: ShardGroup | None = None
        self._step_loop: StepLoop | None = None
        self._start_timeout: float = FIRST_START_SECONDS
        self._is_up = False
        self._up_or_dead = asyncio.Event()

    @property
    def unhealthy_reason(self) -> str | None:
        """Why it cannot generate now, if it cannot."""
        if not (self._is_up and self._group):
            return self.dead_reason or "the shard is restarting"
        if self._group.silent_seconds > self._warmup.step_timeout / 2:
            return "the shard is not answering"
        return None

    @property
    def pids(self) -> list[int]:
        """Of each shard, on its own machine."""
        return self._group.pids if self._group else []

    async def start(self) -> None:
        """Starts and warms up the first group."""
        try:
            seconds = await self._start_group(shrink=self._warmup.lower_memory_limit)
        except ShardError as error:
            explains_itself = error.code == grpc.StatusCode.FAILED_PRECONDITION
            raise StartError(str(error) if explains_itself else f"the shard failed to start: {error}") from None
        self._start_timeout = max(MIN_RESTART_SECONDS, 5 * seconds)
        self._mark_up()

    async def run(self, step_loop: StepLoop) -> None:
        """Runs the loop's steps on one group after another. Returns only when no new group can help."""
        self._step_loop = step_loop
        early_failures = 0  # how many groups in a row have failed soon after their start
        try:
            while self._group:
                began = time.monotonic()
                try:
                    await self._run_until_memory_retry(self._group, step_loop)
                except ShardError as error:
                    log.error("The shard failed, and is being replaced: %s", error)
                    early_failures = early_failures + 1 if time.monotonic() - began < STEADY_SECONDS else 0
                    self._mark_down()
                    blame = step_loop.shards_lost(last_line(error))
                    if blame is Blame.SHARDS:
                        await self.stop()
                        self.give_up("every shard fails on the simplest request; the server's log says why")
                        return
                    if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
                        self._memory.step_ran_out(step_loop.scheduler, request_was_blamed=blame is Blame.REQUEST)
                        step_loop.resize(self._warmup.budget.capacity)  # so that admission checks against it by now
                else:
                    early_failures = 0
                    self._mark_down()
                    step_loop.scheduler.shards_stopped()
                    self._memory.retry_full_budget()
                await self.stop()
                await self._restart(step_loop, early_failures)
                step_loop.resize(self._warmup.budget.capacity)
                self._mark_up()
        except Exception as error:
            log.exception("The scheduler failed")
            self.give_up(f"the scheduler failed with {error!r}")

    async def running_group(self) -> ShardGroup:
        """The group to call. Waits while it restarts, and raises a 503 if the supervisor has given up."""
        await self._up_or_dead.wait()
        if self.dead_reason or not self._group:
            raise RequestError(503, self.dead_reason or "there is no shard")
        return self._group

    def give_up(self, reason: str) -> None:
        """Fails every open request, and every new one until a group is up again."""
        self._is_up = False
        self.dead_reason = reason
        self._up_or_dead.set()
        if self._step_loop:
            self._step_loop.fail_all(503, reason)

    async def stop(self) -> None:
        if self._group:
            await self._group.stop()

    async def _run_until_memory_retry(self, group: ShardGroup, step_loop: StepLoop) -> None:
        """Runs steps until the group should make way for one with more memory. Raises if a shard fails first."""
        steps = asyncio.create_task(group.run_steps(step_loop, self._warmup.step_timeout))
        retry_is_due = asyncio.create_task(self._memory.wait_for_retry(step_loop.scheduler))
        retry_is_due.add_done_callback(lambda _: steps.cancel())
        try:
            await asyncio.wait([steps])
        finally:
            steps.cancel()
            retry_is_due.cancel()
        if not steps.cancelled():
            steps.result()

    async def _restart(self, step_loop: StepLoop, early_failures: int) -> None:
        """Tries until a new group is warm. After a few failures the server counts as dead, but the tries go on."""
        if early_failures:
            await asyncio.sleep(_restart_delay(early_failures))
        start_failures = (ShardError, StartError, OSError)
        async for attempt in AsyncRetrying(
            retry=retry_if_exception_type(start_failures),
            wait=lambda state: _restart_delay(early_failures + state.attempt_number),
        ):
            with attempt:
                self.restarts += 1
                try:
                    await self._start_group(shrink=lambda: self._memory.warmup_ran_out(step_loop.scheduler))
                except start_failures as error:
                    log.error("The new shard failed to start: %s", error)
                    if attempt.retry_state.attempt_number >= FAILED_STARTS_UNTIL_DEAD:
                        self.give_up("the shard cannot start; the server's log says why")
                    await self.stop()
                    raise
        log.info("The new shard is ready%s", f". {self._warmup.budget.table()}" if self._warmup.withheld_bytes else "")

    async def _start_group(self, shrink: Callable[[], None]) -> float:
        """Starts and warms up a group. If memory runs out, fresh processes try again after a call of `shrink`.

        Returns the seconds that the warm-up took, without the wait for other machines.
        """
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(WarmupOutOfMemory), stop=stop_after_attempt(MEMORY_ATTEMPTS), reraise=True
        )
        try:
            return await retrying(self._start_group_once, shrink)
        except WarmupOutOfMemory as error:
            raise StartError(
                f"warm-up ran out of memory {MEMORY_ATTEMPTS} times, each with a smaller budget; is another process "
                f"taking the device's memory? The last error was: {error}\n{self._warmup.budget.table()}"
            ) from None

    async def _start_group_once(self, shrink: Callable[[], None]) -> float:
        self._group = await self._nodes.start(self._start_timeout)
        began = time.monotonic()
        try:
            await self._warmup.run(self._group, self._start_timeout)
        except WarmupOutOfMemory as error:
            log.warning("Warm-up ran out of memory, and starts again with less: %s", error)
            await self.stop()
            shrink()
            raise
        return time.monotonic() - began

    def _mark_down(self) -> None:
        self._is_up = False
        self._up_or_dead.clear()

    def _mark_up(self) -> None:
        self._is_up = True
        self.dead_reason = None
        self._up_or_dead.set()


def _restart_delay(failures: int) -> float:
    """Seconds to wait after this many failures in a row."""
    doublings = min(failures - 1, 10)
    return min(MAX_DELAY_SECONDS, FIRST_DELAY_SECONDS * 2.0**doublings)
