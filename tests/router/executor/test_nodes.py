"""A router's first contact with its machines, which start no process here."""

import asyncio
import contextlib
import socket
from dataclasses import replace

import grpc
import pytest

from lorafleet_proto import protocol, shard_pb2_grpc
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.config import Settings
from lorafleet_router.errors import StartError
from lorafleet_router.executor import group
from lorafleet_router.executor.nodes import Nodes
from lorafleet_router.executor.supervisor import Supervisor
from lorafleet_router.executor.warmup import Warmup


class ScriptedMachine(shard_pb2_grpc.MachineServicer):
    """Answers as `lorafleet shard` does, after awaiting the hook for that call, and claims a shard at `port`."""

    def __init__(self, port=0, on_hello=None, on_run=None):
        self.weights = "w"
        self.runs = 0
        self._port = port
        self._on_hello = on_hello
        self._on_run = on_run

    async def Hello(self, request, context):
        if self._on_hello:
            await self._on_hello(context)
        return pb.HelloReply(protocol=protocol(), weights_digest=self.weights, shards=1)

    async def Run(self, request, context):
        self.runs += 1
        self.launch = request.launch
        if self._on_run:
            await self._on_run(context)
        yield pb.RunReply(pids=[7], ports=[self._port])
        await asyncio.Future()


@contextlib.asynccontextmanager
async def attached(*machines):
    """Serves each machine on a loopback port, and gives the arguments for a `Nodes` that uses them."""
    async with contextlib.AsyncExitStack() as stack:
        addresses = []
        for machine in machines:
            server = grpc.aio.server()
            shard_pb2_grpc.add_MachineServicer_to_server(machine, server)
            addresses.append(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
            await server.start()
            stack.push_async_callback(server.stop, 0)
        yield Settings("", shard_address=tuple(addresses)), [], pb.Launch(), print


def test_a_router_that_another_beats_to_a_machine_goes_on_waiting():
    async def taken_at_first(context):
        if machine.runs == 1:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it serves another router")

    async def scenario():
        async with attached(machine) as arguments:
            await (await Nodes(*arguments).start(20)).stop()

    machine = ScriptedMachine(on_run=taken_at_first)
    asyncio.run(scenario())
    assert machine.runs == 2


@pytest.mark.parametrize(("mode", "skipped"), [("run", False), ("skip", True)])
def test_the_routers_self_check_flag_reaches_other_machines(mode, skipped):
    async def scenario():
        async with attached(machine) as (settings, *arguments):
            await (await Nodes(replace(settings, self_check=mode), *arguments).start(20)).stop()

    machine = ScriptedMachine()
    asyncio.run(scenario())
    assert machine.launch.skip_self_check == skipped


def test_a_machine_that_gets_other_weights_while_the_router_waits_for_the_next_is_refused():
    async def late(context):
        if first.weights == "w":
            first.weights = "other"
            await context.abort(grpc.StatusCode.UNAVAILABLE, "not yet")

    async def scenario():
        async with attached(first, ScriptedMachine(on_hello=late)) as arguments:
            await (await Nodes(*arguments).start(20)).stop()

    first = ScriptedMachine()
    with pytest.raises(StartError, match="its weights differ"):
        asyncio.run(scenario())
    assert first.runs == 0


def test_a_shard_whose_port_is_closed_to_the_router_fails_the_start_by_name(monkeypatch):
    async def scenario(port):
        async with attached(ScriptedMachine(port)) as arguments:
            supervisor = Supervisor(Nodes(*arguments), Warmup(arguments[0]), arguments[0].memory_retry_interval)
            try:
                await asyncio.wait_for(supervisor.start(), 20)
            finally:
                await supervisor.stop()

    monkeypatch.setattr(group, "JOIN_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        with pytest.raises(StartError, match=f"127.0.0.1:{port} cannot be reached; .* any TCP port"):
            asyncio.run(scenario(port))
