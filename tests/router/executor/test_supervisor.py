"""Restarts by the dozen, with a shard that costs nothing to start."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.config import Settings
from lorafleet_router.errors import ShardError
from lorafleet_router.executor import supervisor
from lorafleet_router.executor.step_loop import StepLoop
from lorafleet_router.executor.warmup import Warmup
from lorafleet_router.scheduler.core import Scheduler
from lorafleet_shard.config.sizes import shard_info
from lorafleet_shard.models import load_model_config
from tests.support.simulation import make_sequence


class DoomedShards:
    """Stands for the nodes and for each group that they start: it warms up, and then dies on any token."""

    def __init__(self, tiny):
        self.start_timeouts = []
        self._info = shard_info(load_model_config(tiny.folder), "float32", "cpu", triton=False, free_memory=1 << 30)

    async def start(self, timeout):
        self.start_timeouts.append(timeout)
        return self

    async def stop(self):
        pass

    connect = join = stop

    async def info(self, timeout):
        return [self._info]

    async def probe(self, capacity, timeout):
        return [pb.ProbeReply()]

    async def allocate(self, capacity, timeout):
        return [pb.AllocateReply()]

    async def run_steps(self, step_loop, step_timeout):
        assert step_loop.scheduler.next_step()
        raise ShardError(grpc.StatusCode.INTERNAL, "Traceback\nRuntimeError: planted\n")


@pytest.fixture
def delays(monkeypatch):
    """The waits between restarts, which take no time."""
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    return waits


async def supervise_one_request(shards):
    """Returns the supervisor once it has given up, and what the request got."""
    warmup = Warmup(Settings(""))
    running = supervisor.Supervisor(shards, warmup, memory_retry_interval=300)
    await running.start()
    step_loop = StepLoop(Scheduler(warmup.budget.capacity), source_name=str)
    queue = step_loop.submit([[make_sequence(prompt=[5], max_length=9)]], every_token=True)
    await running.run(step_loop)
    return running, await queue.read()


def test_when_every_request_crashes_the_shard_restarts_back_off_and_then_liveness_fails(tiny, delays):
    running, [error] = asyncio.run(supervise_one_request(DoomedShards(tiny)))
    assert error.message.endswith("ran alone: RuntimeError: planted")
    assert "every shard fails" in running.dead_reason
    assert delays == [0.25, 0.5, 1, 2, 4]


def test_failed_starts_continue_the_back_off_and_the_third_fails_open_requests(tiny, delays):
    class FailsToRestartAtFirst(DoomedShards):
        """The first three restarts fail."""

        async def start(self, timeout):
            await super().start(timeout)
            if 2 <= len(self.start_timeouts) <= 4:
                raise OSError("planted")
            return self

    _, [error] = asyncio.run(supervise_one_request(FailsToRestartAtFirst(tiny)))
    assert (error.status, error.message) == (503, "the shard cannot start; the server's log says why")
    assert delays[:4] == [0.25, 0.5, 1, 2]


def test_a_server_that_stops_during_a_restart_starts_no_further_shards(tiny, delays):
    class HangsAtRestart(DoomedShards):
        """The first restart is cancelled, as it is when the server shuts down."""

        async def start(self, timeout):
            await super().start(timeout)
            if len(self.start_timeouts) == 2:
                asyncio.current_task().cancel()
                await asyncio.Future()
            return self

    shards = HangsAtRestart(tiny)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(supervise_one_request(shards))
    assert len(shards.start_timeouts) == 2


def test_a_long_first_wait_for_a_machine_does_not_lengthen_the_deadlines_of_restarts(tiny, delays, monkeypatch):
    shards = DoomedShards(tiny)
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: 3000 * len(shards.start_timeouts)))
    asyncio.run(supervise_one_request(shards))
    assert shards.start_timeouts[:2] == [3600, 120]
