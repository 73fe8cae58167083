"""Restarts by the dozen, with a shard that costs nothing to start."""

import asyncio
from array import array

import grpc
import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router import supervisor
from lorafleet_router.scheduler.sequence import BASE, Sequence
from lorafleet_router.settings import Settings
from lorafleet_router.shards import ShardError
from lorafleet_shard.models import describe
from lorafleet_shard.models.sizes import info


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

        async def call_all(self, method, request, seconds):
            sizes = info(describe(tiny.folder), "float32", "cpu", False, 1 << 30)
            return [{"Info": sizes, "Probe": pb.ProbeReply(), "Allocate": pb.AllocateReply()}[method]]

        async def run_steps(self, engine, step_timeout):
            assert engine.scheduler.next_step()
            raise ShardError(grpc.StatusCode.INTERNAL, "Traceback\nRuntimeError: planted\n")

        async def stop(self):
            pass

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(supervisor, "Machines", Doomed)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    return waits


def test_when_every_request_crashes_the_shard_restarts_back_off_and_then_liveness_fails(delays):
    async def scenario():
        running = supervisor.Supervisor(Settings(""), [], pb.Launch(), print)
        await running.start()
        mailbox = running.engine.submit([[Sequence(0, BASE, array("i", [5]), 9, pb.Sampling(), frozenset())]], True)
        await running.run()
        [error] = await mailbox.read()
        assert error.message.endswith("ran alone: RuntimeError: planted")
        assert "every shard fails" in running.dead

    asyncio.run(scenario())
    assert delays == [0.25, 0.5, 1, 2, 4]
