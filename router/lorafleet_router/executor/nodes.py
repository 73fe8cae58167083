"""Starts a group's shards: first those of each `lorafleet shard`, in the order of the flags, then this machine's."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Iterable
from typing import Any, Self

import grpc
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_delay, wait_fixed

from lorafleet_proto import MACHINE_OPTIONS, credentials, protocol, shard_pb2_grpc
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.config import Settings
from lorafleet_router.errors import ShardError, StartError
from lorafleet_router.executor.group import Node, ShardGroup
from lorafleet_router.executor.processes import OutputSink, ShardProcesses
from lorafleet_router.executor.shard_client import Credentials

log = logging.getLogger(__name__)
HELLO_SECONDS = 10  # for a node to answer the first call
RETRY_SECONDS = 0.25  # between attempts to reach a node that is absent
REMIND_SECONDS = 30  # between the log's lines on a node that is being waited for
RUN_SECONDS = 60  # for a node to start its shards; its previous ones may take 30 s to die
# What a call gets from a node that is not up yet, or serves another router.
ABSENT_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


class Nodes:
    """The machines that run shards: those of --shard-address, and the router's own. Each `start` makes a new group."""

    def __init__(self, settings: Settings, command: Iterable[str], launch: pb.Launch, output: OutputSink) -> None:
        """`command` starts a shard on this machine, and `output` is given what such shards print."""
        self._settings = settings
        self._command = command
        self._launch = launch
        self._output = output
        self._credentials = credentials(settings.shard_secret or "")
        self._router_id = uuid.uuid4().hex
        self._weights_digest = launch.weights_digest  # a router without weights of its own takes the first node's
        self._remote_counts: list[int] | None = None  # how many shards each other node ran in the last group

    async def start(self, timeout: float) -> ShardGroup:
        """Starts the processes of a new group. Waits `timeout` seconds for nodes that are down or serve another router.

        Each attempt checks all nodes again, since any of them may have been replaced meanwhile.
        """
        remind_after = 1.0  # seconds since the first attempt

        def remind(state: RetryCallState) -> None:
            nonlocal remind_after
            waited = state.seconds_since_start or 0
            if state.outcome and waited > remind_after:
                log.warning("Waiting for %s", state.outcome.exception())
                remind_after = waited + REMIND_SECONDS

        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: isinstance(error, ShardError) and error.code in ABSENT_CODES),
            wait=wait_fixed(RETRY_SECONDS),
            stop=stop_after_delay(timeout),
            before_sleep=remind,
            reraise=True,
        )
        return ShardGroup(await retrying(self._start_all), self._credentials)

    async def _start_all(self) -> list[Node]:
        addresses = self._settings.shard_address
        counts = [await self._greet(address) for address in addresses]
        shards = self._settings.num_shard or sum(counts) or 1
        if sum(counts) > shards:
            raise StartError(f"--num-shard is {shards}, but the machines of --shard-address run {sum(counts)} shards")
        if self._remote_counts and counts != self._remote_counts:
            # The budget and the packed adapters were made for the old numbers.
            raise StartError(f"the machines of --shard-address ran {self._remote_counts} shards, and now run {counts}")
        self._remote_counts = counts

        nodes: list[Node] = []
        first_rank = 0
        try:
            for address, count in zip(addresses, counts, strict=True):
                ranks = range(first_rank, first_rank + count)
                nodes.append(await self._start_remote(address, self._launch_for(ranks, shards)))
                first_rank += count
            if first_rank < shards:
                nodes.append(await self._start_local(self._launch_for(range(first_rank, shards), shards)))
        except BaseException:
            await asyncio.gather(*(node.processes.stop() for node in nodes))
            raise
        return nodes

    def _launch_for(self, ranks: range, shards: int) -> pb.Launch:
        launch = pb.Launch(shards=shards, neighbours=ranks)
        launch.MergeFrom(self._launch)
        launch.skip_self_check = self._settings.self_check == "skip"
        return launch

    async def _start_local(self, launch: pb.Launch) -> Node:
        addresses = [f"unix:{launch.sockets}/shard-{rank}" for rank in launch.neighbours]
        processes = await ShardProcesses.spawn(self._command, launch, addresses, self._output)
        return Node(name="", addresses=addresses, processes=processes)

    async def _start_remote(self, address: str, launch: pb.Launch) -> Node:
        request = pb.RunRequest(router=self._router_id, launch=launch)
        processes = await RemoteProcesses.spawn(address, request, self._credentials)
        host = address.rpartition(":")[0]
        return Node(name=address, addresses=[f"{host}:{port}" for port in processes.ports], processes=processes)

    async def _greet(self, address: str) -> int:
        """Checks that the node has the same release and model. Returns how many shards it runs."""
        hello = await self._hello(address)
        who = f"the shard at {address}"
        if hello.protocol != protocol():
            raise StartError(
                f"{who} speaks protocol {hello.protocol!r}, and this router {protocol()!r}; install one release on both"
            )
        if hello.config_digest != self._launch.config_digest:
            raise StartError(f"{who} has another model, {hello.model!r}: its config.json differs")
        if not self._launch.dummy_weights:
            if not hello.weights_digest:
                raise StartError(f"{who} lacks weights of {hello.model!r}; for random ones, pass --load-format dummy")
            if self._weights_digest and hello.weights_digest != self._weights_digest:
                raise StartError(f"{who} has another model, {hello.model!r}: its weights differ")
            self._weights_digest = hello.weights_digest
        return hello.shards

    async def _hello(self, address: str) -> pb.HelloReply:
        try:
            # A new channel each time, since gRPC is slow to ask again for a name that did not resolve.
            async with grpc.aio.insecure_channel(address, MACHINE_OPTIONS) as channel:
                reply: pb.HelloReply = await shard_pb2_grpc.MachineStub(channel).Hello(
                    pb.HelloRequest(router=self._router_id), timeout=HELLO_SECONDS, metadata=self._credentials
                )
                return reply
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise StartError(f"the shard at {address} has another --shard-secret") from None
            if error.code() not in ABSENT_CODES:
                raise StartError(f"{address} is no `lorafleet shard`: it answered {error.code().name}") from None
            raise ShardError(error.code(), f"the shard at {address}: {error.details()}") from None


class RemoteProcesses:
    """Like `ShardProcesses`, on another machine. They live as long as the `Run` call that started them."""

    def __init__(self, address: str, channel: grpc.aio.Channel, call: Any, started: pb.RunReply) -> None:
        self.pids = list(started.pids)
        self.ports = list(started.ports)
        self._channel = channel
        self.death: asyncio.Future[str] = asyncio.create_task(self._watch(address, call))

    @classmethod
    async def spawn(cls, address: str, request: pb.RunRequest, metadata: Credentials) -> Self:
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
            stack.pop_all()  # the channel stays open until `stop`
        return cls(address, channel, call, started)

    async def stop(self) -> None:
        await self._channel.close()

    async def _watch(self, address: str, call: Any) -> str:
        with contextlib.suppress(grpc.RpcError, asyncio.CancelledError):
            # The call's second and last reply says how a shard died.
            if (reply := await call.read()) is not grpc.aio.EOF:
                return f"at {address}, {reply.death}"
        return f"the connection to {address} was lost"
