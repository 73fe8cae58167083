"""The memory budget through restarts, with the real supervisor and scheduler, and shards that cost nothing to start."""

import asyncio
import contextlib
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.config import Settings
from lorafleet_router.errors import RequestError, ShardError
from lorafleet_router.executor import memory_backoff, supervisor
from lorafleet_router.executor.step_loop import StepLoop
from lorafleet_router.executor.warmup import Warmup
from lorafleet_router.scheduler.core import Scheduler
from lorafleet_shard.config.sizes import shard_info
from lorafleet_shard.models import load_model_config
from tests.support.simulation import make_sequence

OUT_OF_MEMORY = ShardError(grpc.StatusCode.RESOURCE_EXHAUSTED, "planted")
POISON = 99  # the sequence with this id runs any shard out of memory
INTERVAL = 300


class Shards:
    """Stands for the nodes and for each group that they start. Every token that it samples is 1."""

    def __init__(self, tiny):
        self.budgets = []  # the KV blocks of each group that warmed up
        self.max_blocks = 1 << 30  # a warm-up with more runs out of memory
        self.failures = 0  # how many more groups run out of memory at once
        self._info = shard_info(load_model_config(tiny.folder), "float32", "cpu", triton=False, free_memory=1 << 30)

    async def start(self, timeout):
        return self

    async def stop(self):
        pass

    connect = join = stop

    async def info(self, timeout):
        return [self._info]

    async def probe(self, capacity, timeout):
        return [pb.ProbeReply()]

    async def allocate(self, capacity, timeout):
        if capacity.blocks > self.max_blocks:
            raise OUT_OF_MEMORY
        self.budgets.append(capacity.blocks)
        return [pb.AllocateReply()]

    async def run_steps(self, step_loop, step_timeout):
        scheduler = step_loop.scheduler
        while True:
            await asyncio.sleep(0)
            if self.failures:
                self.failures -= 1
                raise OUT_OF_MEMORY
            if step := scheduler.next_step():
                ids = [allocation.sequence.id for allocation, _ in scheduler.in_flight[0].entries]
                if POISON in ids:
                    raise OUT_OF_MEMORY
                ones = [1] * len(ids)
                result = pb.StepResult(epoch=step.epoch, step=step.step, sequences=ids, tokens=ones, logprobs=ones)
                step_loop.receive_step(result)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The time as the back-off sees it, which only the test moves. Restarts have no delay."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(memory_backoff, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(memory_backoff, "IDLE_POLL_SECONDS", 0)
    monkeypatch.setattr(supervisor, "MAX_DELAY_SECONDS", 0)
    return clock


@contextlib.asynccontextmanager
async def supervised(shards, **settings):
    warmup = Warmup(replace(Settings("", memory_limit=200 << 20), **settings))
    running = supervisor.Supervisor(shards, warmup, INTERVAL)
    await running.start()
    step_loop = StepLoop(Scheduler(warmup.budget.capacity), source_name=str)
    task = asyncio.create_task(running.run(step_loop))
    yield warmup, step_loop
    assert not running.dead_reason
    task.cancel()


async def settle():
    """Gives the event loop more turns than a dozen restarts take."""
    for _ in range(300):
        await asyncio.sleep(0)


def submit(step_loop, number, max_length):
    return step_loop.submit([[make_sequence(id=number, prompt=[5], max_length=max_length)]], every_token=False)


def test_the_budget_never_falls_below_half_and_comes_back_ever_more_slowly(tiny, clock):
    async def run():
        shards = Shards(tiny)
        async with supervised(shards) as (warmup, step_loop):
            full = warmup.budget
            for wait in (INTERVAL, 2 * INTERVAL, 4 * INTERVAL):
                shards.failures = 12
                await settle()
                assert not shards.failures
                assert warmup.withheld_bytes == pytest.approx((full.total - full.weights) / 2, rel=0.02)
                clock.now += wait - 1
                await settle()
                assert step_loop.scheduler.capacity.blocks < full.capacity.blocks
                clock.now += 1
                await settle()
                assert (step_loop.scheduler.capacity, warmup.withheld_bytes) == (full.capacity, 0)

    asyncio.run(run())


def test_a_busy_server_waits_longer_and_its_requests_go_on_unsuspected(tiny, clock):
    async def run():
        shards = Shards(tiny)
        shards.failures = 1
        async with supervised(shards) as (warmup, step_loop):
            await settle()
            queue = submit(step_loop, 1, max_length=2000)
            clock.now = INTERVAL
            await settle()
            assert warmup.withheld_bytes
            clock.now = INTERVAL * memory_backoff.BUSY_WAIT_FACTOR
            await settle()
            assert shards.budgets[-1] == shards.budgets[0]
            assert [output.token for output in await queue.read()] == [1] * 1999

    asyncio.run(run())


@pytest.mark.parametrize("memory_limit", [200 << 20, 60 << 20], ids=["roomy", "one context fills the cache"])
def test_a_request_that_runs_shards_out_of_memory_costs_no_memory_and_no_other_request(tiny, memory_limit):
    async def run():
        shards = Shards(tiny)
        async with supervised(shards, memory_limit=memory_limit) as (warmup, step_loop):
            for number in range(7):
                submit(step_loop, number, max_length=warmup.budget.capacity.context)
            [error] = await submit(step_loop, POISON, max_length=9).read()
            assert isinstance(error, RequestError) and error.status == 500
            await settle()
            assert set(step_loop.scheduler.sequences) >= set(range(7))
            assert min(shards.budgets) <= shards.budgets[-1] == shards.budgets[0]

    asyncio.run(run())


def test_a_retry_that_cannot_allocate_goes_back_to_the_smaller_budget(tiny, clock):
    async def run():
        shards = Shards(tiny)
        shards.failures = 2
        async with supervised(shards):
            await settle()
            shards.max_blocks = shards.budgets[-1]  # another process has taken the rest
            clock.now = INTERVAL
            await settle()
            assert shards.budgets[2:] == [shards.max_blocks] * 2

    asyncio.run(run())
