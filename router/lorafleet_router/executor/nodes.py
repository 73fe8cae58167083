"""Starts a group's shards: first those of each `lorafleet shard`, in the order of the flags, then this machine's."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Iterable
from typing import Any, Self

import grpc

from lorafleet_proto import MACHINE_OPTIONS, credentials, protocol, shard_pb2_grpc
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.config import Settings
from lorafleet_router.errors import ShardError, StartError
from lorafleet_router.executor.group import Group, Machine
from lorafleet_router.executor.processes import OutputSink, ShardProcesses

log = logging.getLogger(__name__)
HELLO_SECONDS = 10
RETRY_SECONDS = 0.25
REMIND_SECONDS = 30
RUN_SECONDS = 60  # the last shards may take 30 to die
ABSENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


class Nodes:
    def __init__(self, settings: Settings, command: Iterable[str], launch: pb.Launch, output: OutputSink) -> None:
        self._settings = settings
        self._command = command
        self._launch = launch
        self._output = output
        self._credentials = credentials(settings.shard_secret or "")
        self._router = uuid.uuid4().hex
        self._weights = launch.weights_digest  # without weights of its own, the router goes by the first machine's
        self._counts: list[int] | None = None
        self._names: dict[str, str] = {}

    async def start(self, seconds: float) -> Group:
        """Waits that long for machines that are absent or taken. Each try greets all, since any may have changed."""
        remind = time.monotonic() + 1
        deadline = time.monotonic() + seconds
        while True:
            try:
                machines = await self._run_all()
                break
            except ShardError as error:
                if error.code not in ABSENT or time.monotonic() > deadline:
                    raise
                if time.monotonic() > remind:
                    log.warning("Waiting for %s", error)
                    remind = time.monotonic() + REMIND_SECONDS
            await asyncio.sleep(RETRY_SECONDS)
        return Group(machines, self._credentials, self._names)

    async def _run_all(self) -> list[Machine]:
        addresses = self._settings.shard_address
        counts = [await self._greet(address) for address in addresses]
        shards = self._settings.num_shard or sum(counts) or 1
        if sum(counts) > shards:
            raise StartError(f"--num-shard is {shards}, but the machines of --shard-address run {sum(counts)} shards")
        if counts != (self._counts or counts):  # the budget and the packed adapters are for the old numbers
            raise StartError(f"the machines of --shard-address ran {self._counts} shards, and now run {counts}")
        self._counts, machines, first = counts, list[Machine](), 0
        try:
            for address, count in zip([*addresses, ""], [*counts, shards - sum(counts)], strict=True):
                launch = pb.Launch(shards=shards, neighbours=range(first, first + count))
                launch.MergeFrom(self._launch)
                launch.skip_self_check = self._settings.self_check == "skip"
                if count:
                    machines.append(await (self._elsewhere(address, launch) if address else self._here(launch)))
                first += count
        except BaseException:
            await asyncio.gather(*(machine.processes.stop() for machine in machines))
            raise
        return machines

    async def _here(self, launch: pb.Launch) -> Machine:
        addresses = [f"unix:{launch.sockets}/shard-{shard}" for shard in launch.neighbours]
        return Machine("", addresses, await ShardProcesses.spawn(self._command, launch, addresses, self._output))

    async def _elsewhere(self, address: str, launch: pb.Launch) -> Machine:
        remote = await Remote.run(address, pb.RunRequest(router=self._router, launch=launch), self._credentials)
        return Machine(address, [f"{address.rpartition(':')[0]}:{port}" for port in remote.ports], remote)

    async def _greet(self, address: str) -> int:
        """Returns how many shards the machine runs."""
        hello, at = await self._hello(address), f"the shard at {address}"
        if hello.protocol != protocol():
            raise StartError(
                f"{at} speaks protocol {hello.protocol!r}, and this router {protocol()!r}; install one release on both"
            )
        if hello.config_digest != self._launch.config_digest:
            raise StartError(f"{at} has another model, {hello.model!r}: its config.json differs")
        if not self._launch.dummy_weights:
            if not hello.weights_digest:
                raise StartError(f"{at} lacks weights of {hello.model!r}; for random ones, pass --load-format dummy")
            if hello.weights_digest != (self._weights or hello.weights_digest):
                raise StartError(f"{at} has another model, {hello.model!r}: its weights differ")
            self._weights = hello.weights_digest
        return hello.shards

    async def _hello(self, address: str) -> pb.HelloReply:
        try:
            # A new channel each time, since gRPC is slow to ask again for a name that did not resolve.
            async with grpc.aio.insecure_channel(address, MACHINE_OPTIONS) as channel:
                reply: pb.HelloReply = await shard_pb2_grpc.MachineStub(channel).Hello(
                    pb.HelloRequest(router=self._router), timeout=HELLO_SECONDS, metadata=self._credentials
                )
                return reply
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise StartError(f"the shard at {address} has another --shard-secret") from None
            if error.code() not in ABSENT:
                raise StartError(f"{address} is no `lorafleet shard`: it answered {error.code().name}") from None
            raise ShardError(error.code(), f"the shard at {address}: {error.details()}") from None


class Remote:
    """Like `ShardProcesses`, on another machine. They live as long as the call that started them."""

    def __init__(self, address: str, channel: grpc.aio.Channel, call: Any, started: pb.RunReply) -> None:
        self.pids = list(started.pids)
        self.ports = list(started.ports)
        self._channel = channel
        self.death: asyncio.Future[str] = asyncio.create_task(self._watch(address, call))

    @classmethod
    async def run(cls, address: str, request: pb.RunRequest, metadata: Any) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            channel = await stack.enter_async_context(grpc.aio.insecure_channel(address, MACHINE_OPTIONS))
            call = shard_pb2_grpc.MachineStub(channel).Run(request, metadata=metadata)
            try:
                started = await asyncio.wait_for(call.read(), RUN_SECONDS)
            except grpc.aio.AioRpcError as error:
                raise ShardError(error.code(), f"the shard at {address}: {error.details()}") from None
            except TimeoutError:
                started = grpc.aio.EOF
            if started is grpc.aio.EOF:
                raise ShardError(grpc.StatusCode.UNAVAILABLE, f"the shard at {address}: it started nothing")
            stack.pop_all()
        return cls(address, channel, call, started)

    async def stop(self) -> None:
        await self._channel.close()

    async def _watch(self, address: str, call: Any) -> str:
        with contextlib.suppress(grpc.RpcError, asyncio.CancelledError):
            if (reply := await call.read()) is not grpc.aio.EOF:
                return f"at {address}, {reply.death}"
        return f"the connection to {address} was lost"
