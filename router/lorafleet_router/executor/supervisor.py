"""Keeps a group of shards running: the first warm-up, then a new group and a replay whenever a shard fails."""

import asyncio
import logging
import time
from array import array
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import grpc
from google.protobuf.message import Message

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.config import Settings
from lorafleet_router.errors import RequestError, ShardError, StartError
from lorafleet_router.executor.budget import MemoryBudget, make_budget, tightest
from lorafleet_router.executor.group import Group
from lorafleet_router.executor.nodes import Nodes
from lorafleet_router.executor.step_loop import StepLoop
from lorafleet_router.scheduler.sequence import BASE, Sequence

log = logging.getLogger(__name__)
OUT_OF_MEMORY = grpc.StatusCode.RESOURCE_EXHAUSTED

FIRST_START_SECONDS = 3600  # for each call; the largest models load slowly from network disks
ADAPTER_CALL_SECONDS = 120
MEMORY_ATTEMPTS = 4
FAILED_STARTS_UNTIL_DEAD = 3
STEADY_SECONDS = 60  # a shard that lasted this long is replaced without delay
CANARY = -1  # a sequence id that no request has
FIRST_DELAY = 0.25
LONGEST_DELAY = 10


class Supervisor:
    info: pb.InfoReply
    budget: MemoryBudget
    engine: StepLoop

    def __init__(
        self, settings: Settings, command: Iterable[str], launch: pb.Launch, output: Callable[[bytes], None]
    ) -> None:
        self.group: Group | None = None
        self.restarts = self.graphs = 0
        self.dead: str | None = None  # why only a restart of the whole server can help
        self._settings = settings
        self._machines = Nodes(settings, command, launch, output)
        self._call_seconds: float = FIRST_START_SECONDS
        self._step_timeout = 0.0
        self._extra_scratch = 0
        self._up = False
        self._settled = asyncio.Event()  # up or dead

    @property
    def trouble(self) -> str | None:
        """Why it cannot generate now, if it cannot."""
        if not (self._up and self.group):
            return self.dead or "the shard is restarting"
        return "the shard is not answering" if self.group.silence > self._step_timeout / 2 else None

    @property
    def pids(self) -> list[int]:
        """Of each shard, on its own machine."""
        return self.group.pids if self.group else []

    async def start(self) -> None:
        try:
            seconds = await self._bring_up(None)
        except ShardError as error:
            known = error.code == grpc.StatusCode.FAILED_PRECONDITION
            raise StartError(str(error) if known else f"the shard failed to start: {error}") from None
        self._call_seconds = max(120, 5 * seconds)
        self.engine = StepLoop(self.budget.capacity)
        self._set_up()

    async def run(self) -> None:
        """Returns only when no new shard can help."""
        short_lives = 0
        try:
            while self.group:
                began = time.monotonic()
                try:
                    await self.group.run_steps(self.engine, self._step_timeout)
                except ShardError as error:
                    log.error("The shard failed, and is being replaced: %s", error)
                    short_lives = short_lives + 1 if time.monotonic() - began < STEADY_SECONDS else 0
                    if not self._requeue(error):
                        await self.stop()
                        return self.give_up("every shard fails on the simplest request; the server's log says why")
                    await self._replace(error.code == OUT_OF_MEMORY, short_lives)
        except Exception as error:
            log.exception("The scheduler failed")
            self.give_up(f"the scheduler failed with {error!r}")

    async def call(self, method: str, request: Message) -> Any:
        """A call about adapters or grammars, which outlasts a restart."""
        while True:
            await self._settled.wait()
            if self.dead or not self.group:
                raise RequestError(503, self.dead or "there is no shard")
            try:
                return await self.group.call(method, request, ADAPTER_CALL_SECONDS)
            except ShardError as error:
                if error.code != grpc.StatusCode.UNAVAILABLE:
                    raise
                await asyncio.sleep(FIRST_DELAY)  # `run` is about to notice

    def give_up(self, reason: str) -> None:
        self._up = False
        self.dead = reason
        self._settled.set()
        self.engine.fail_all(503, reason)

    async def stop(self) -> None:
        if self.group:
            await self.group.stop()

    def _requeue(self, error: ShardError) -> bool:
        """Whenever a request is blamed, a harmless one follows. Returns False if that is blamed too."""
        self._up = False
        self._settled.clear()
        scheduler = self.engine.scheduler
        blamed = scheduler.shards_lost(str(error).strip().rpartition("\n")[2])
        self.engine.deliver(blamed, 500)
        if blamed and blamed[0].sequence == CANARY:
            return False
        if blamed and CANARY not in scheduler.sequences:
            length = min(3, scheduler.capacity.context)
            scheduler.submit(Sequence(CANARY, BASE, array("i", [0]), length, pb.Sampling(), frozenset()))
        return True

    async def _replace(self, out_of_memory: bool, short_lives: int) -> None:
        failed_starts = 0
        settings = self._settings
        while not self._up:
            await self.stop()
            if setbacks := short_lives + failed_starts:
                await asyncio.sleep(min(LONGEST_DELAY, FIRST_DELAY * 2 ** min(setbacks - 1, 10)))
            self.restarts += 1
            try:
                if out_of_memory:
                    self._lower_the_limit()
                await self._bring_up(None if out_of_memory else self.budget)
            except (ShardError, StartError, OSError) as error:
                log.error("The new shard failed to start: %s", error)
                out_of_memory, self._settings = False, settings  # the old budget may fit again by now
                failed_starts += 1
                if failed_starts >= FAILED_STARTS_UNTIL_DEAD:
                    self.give_up("the shard cannot start; the server's log says why")
            else:
                log.info("The new shard is ready" + (f". {self.budget.table()}" if out_of_memory else ""))
                self.engine.deliver(self.engine.scheduler.resize(self.budget.capacity), 503)
                self._set_up()

    async def _bring_up(self, budget: MemoryBudget | None) -> float:
        """Starts a group within `budget`, or a new one. If memory runs out, fresh processes try a smaller.

        Returns the seconds that it took, without the wait for machines.
        """
        cause = ""
        for _ in range(MEMORY_ATTEMPTS):
            seconds = self._call_seconds
            self.group = group = await self._machines.start(seconds)
            began = time.monotonic()
            await group.connect()
            self.info = tightest(await group.call_all("Info", pb.InfoRequest(), seconds))
            await group.join()
            try:
                if budget is None:
                    self.budget = budget = make_budget(self._settings, self.info, self._extra_scratch)
                    scratch = max(probe.scratch for probe in await group.call_all("Probe", budget.capacity, seconds))
                    if scratch > budget.scratch:
                        self._extra_scratch += scratch - budget.scratch
                        self.budget = budget = make_budget(self._settings, self.info, self._extra_scratch)
                [reply, *_] = await group.call_all("Allocate", budget.capacity, seconds)
            except ShardError as error:
                if error.code != OUT_OF_MEMORY:
                    raise
                log.warning("Warm-up ran out of memory, and starts again with less: %s", error)
                await group.stop()
                self._lower_the_limit()
                budget = None
                cause = str(error)
            else:
                self.budget, self.graphs = budget, reply.graphs
                self._step_timeout = self._settings.step_timeout or max(30, 20 * reply.slowest_step_seconds)
                if self._step_timeout < 2 * reply.slowest_step_seconds:
                    log.warning("A warm-up step took %.2f s; raise --step-timeout", reply.slowest_step_seconds)
                return time.monotonic() - began
        raise StartError(
            f"warm-up ran out of memory {MEMORY_ATTEMPTS} times, each with a smaller budget; is another process "
            f"taking the device's memory? The last error was: {cause}\n{self.budget.table()}"
        )

    def _lower_the_limit(self) -> None:
        budget = self.budget
        self._settings = replace(self._settings, memory_limit=budget.total - (budget.total - budget.weights) // 5)

    def _set_up(self) -> None:
        self._up = True
        self.dead = None
        self._settled.set()
