"""Restarts by the dozen, with a shard that costs nothing to start."""

import asyncio
from array import array
from types import SimpleNamespace

import grpc
import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.config import Settings
from lorafleet_router.errors import ShardError
from lorafleet_router.executor import supervisor
from lorafleet_router.scheduler.sequence import BASE, Sequence
from lorafleet_shard.config.sizes import shard_info
from lorafleet_shard.models import load_model_config


@pytest.fixture
def delays(tiny, monkeypatch):
    """Plants a shard that warms up and then dies on any token. Returns the waits between restarts."""
    waits = []

    class Doomed:
        def __init__(self, *_):
            pass

        async def start(self, seconds):
            return self

        async def join(self):
            pass

        connect = join

        async def call_all(self, method, request, seconds):
            sizes = shard_info(load_model_config(tiny.folder), "float32", "cpu", False, 1 << 30)
            return [{"Info": sizes, "Probe": pb.ProbeReply(), "Allocate": pb.AllocateReply()}[method]]

        async def run_steps(self, engine, step_timeout):
            assert engine.scheduler.next_step()
            raise ShardError(grpc.StatusCode.INTERNAL, "Traceback\nRuntimeError: planted\n")

        async def stop(self):
            pass

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(supervisor, "Nodes", Doomed)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    return waits


def test_when_every_request_crashes_the_shard_restarts_back_off_and_then_liveness_fails(delays):
    async def scenario():
        running = supervisor.Supervisor(Settings(""), [], pb.Launch(), print)
        await running.start()
        queue = running.engine.submit([[Sequence(0, BASE, array("i", [5]), 9, pb.Sampling(), frozenset())]], True)
        await running.run()
        [error] = await queue.read()
        assert error.message.endswith("ran alone: RuntimeError: planted")
        assert "every shard fails" in running.dead

    asyncio.run(scenario())
    assert delays == [0.25, 0.5, 1, 2, 4]


def test_a_long_first_wait_for_a_machine_does_not_lengthen_the_deadlines_of_restarts(delays, monkeypatch):
    allowed = []

    async def start(self, seconds):
        allowed.append(seconds)
        return self

    monkeypatch.setattr(supervisor.Nodes, "start", start)
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: 3000 * len(allowed)))

    async def scenario():
        running = supervisor.Supervisor(Settings(""), [], pb.Launch(), print)
        await running.start()
        running.engine.submit([[Sequence(0, BASE, array("i", [5]), 9, pb.Sampling(), frozenset())]], True)
        await running.run()

    asyncio.run(scenario())
    assert allowed[:2] == [3600, 120]
