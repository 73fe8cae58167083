"""A group of shards, as if it were one. Each call has a deadline, and ends at once if any process dies."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import grpc
from google.protobuf.message import Message

from lorafleet_proto import CHANNEL_OPTIONS, shard_pb2_grpc
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import ShardError
from lorafleet_router.executor.loaders import Loaders
from lorafleet_router.executor.step_loop import StepLoop

TICK = 0.1  # seconds
HEARTBEAT_TICKS = 10  # an idle shard gets an empty step this often, so that a frozen one is found before a request is
LEAST_LOAD_SECONDS = 60
JOIN_SECONDS = 180
T = TypeVar("T")


class Running(Protocol):
    pids: list[int]
    death: "asyncio.Future[str]"

    async def stop(self) -> None: ...


class Machine(NamedTuple):
    name: str  # its --shard-address; empty for the router's own
    addresses: list[str]  # of its shards
    processes: Running


class Group:
    def __init__(self, machines: Sequence[Machine], credentials: Any, names: dict[str, str]) -> None:
        """`names` outlives the group; see `Loaders`."""
        self.pids = [pid for machine in machines for pid in machine.processes.pids]
        self.silence = 0.0  # seconds without a result while one is due
        self._load_silence = 0.0
        self._machines = machines
        self._credentials = credentials
        self._names = names
        self._deaths = [machine.processes.death for machine in machines]
        addresses = [address for machine in machines for address in machine.addresses]
        self._channels = {address: grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) for address in addresses}
        self._stubs = [shard_pb2_grpc.ShardStub(self._channels[address]) for address in addresses]
        firsts = {machine.name: addresses.index(machine.addresses[0]) for machine in machines}
        self._loaders = Loaders({name: partial(self._ask, shard) for name, shard in firsts.items()}, names)

    async def call_all(self, method: str, request: Message, seconds: float) -> list[Any]:
        """The first failure ends it, since the others may wait for that shard for ever."""

        async def ask(shard: int) -> Any:
            return await self._blaming(shard, self._ask(shard, method, request, seconds))

        return await self._first(_gather(map(ask, range(len(self._stubs)))))

    async def connect(self) -> None:
        """A firewall may let through a machine's own port and not those of its shards."""
        deadline = asyncio.get_running_loop().time() + JOIN_SECONDS
        for address in (address for machine in self._machines if machine.name for address in machine.addresses):
            try:
                async with asyncio.timeout_at(deadline):
                    await self._first(self._channels[address].channel_ready())
            except TimeoutError:
                message = f"the shard at {address} cannot be reached; the router must reach its machine on any TCP port"
                raise ShardError(grpc.StatusCode.FAILED_PRECONDITION, message) from None

    async def join(self) -> None:
        """Lets the shards find each other."""
        meeting = uuid.uuid4().hex
        if len(self._machines) > 1:
            port = (await self._first(self._ask(0, "OpenMeeting", pb.OpenRequest(), JOIN_SECONDS))).port
            meeting = f"{self._machines[0].name.rpartition(':')[0]}:{port}"
        try:
            if len(self._stubs) > 1:
                await self.call_all("Join", pb.JoinRequest(meeting=meeting), JOIN_SECONDS)
        except ShardError as error:
            if len(self._machines) == 1 or error.code == grpc.StatusCode.UNAVAILABLE:
                raise
            raise ShardError(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the shards did not find each other at {meeting}. Every machine must reach that host, and the others, "
                f"on any port; GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose the interface. The cause: {error}",
            ) from None

    async def call(self, method: str, request: Any, seconds: float) -> Any:
        """About adapters or grammars."""
        if method == "PrepareAdapter":
            return await self._first(self._loaders.prepare(request, seconds))
        if method == "ReleaseAdapter":
            return await self._first(self._loaders.release(request, seconds))
        return await self._first(self._ask(0, method, request, seconds))

    async def run_steps(self, engine: StepLoop, step_timeout: float) -> None:
        """Serves the engine until a shard fails, and raises why."""
        streams = [stub.Step(metadata=self._credentials) for stub in self._stubs]
        queues = [asyncio.Queue[pb.StepRequest]() for _ in streams]
        arrived: dict[str | int, dict[int, pb.StepReply]] = {}  # by digest or step, then by shard

        def send(step: pb.StepRequest) -> None:
            for load in step.loads:
                load.name = self._names.get(load.digest, "")
            for queue in queues:
                queue.put_nowait(step)

        def receive(shard: int, reply: pb.StepReply) -> None:
            """A step or a load is done when every shard has done it. Only the first shard's result has tokens."""
            loaded = reply.HasField("loaded")
            replies = arrived.setdefault(key := reply.loaded.digest if loaded else reply.result.step, {})
            replies[shard] = reply
            if len(replies) < len(streams):
                return
            del arrived[key]
            if loaded:
                self._load_silence = 0
                engine.receive(max(replies.values(), key=lambda one: one.loaded.error))
            else:
                self.silence = 0
                engine.receive(replies[0])

        async def write(stream: Any, queue: asyncio.Queue[pb.StepRequest]) -> None:
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                while True:
                    await stream.write(await queue.get())
            await asyncio.Future()  # the stream has ended, and `read` will say why

        async def read(shard: int) -> None:
            with _as_shard_errors():
                while (reply := await streams[shard].read()) is not grpc.aio.EOF:
                    receive(shard, reply)
            raise ShardError(grpc.StatusCode.UNAVAILABLE, "it closed the step stream")

        async def schedule() -> None:
            while True:
                engine.work_arrived.clear()
                engine.send_steps()
                await engine.work_arrived.wait()

        engine.send = send
        try:
            readers = (self._blaming(shard, read(shard)) for shard in range(len(streams)))
            await self._first(*map(write, streams, queues), *readers, schedule(), self._watch(engine, step_timeout))
        finally:
            engine.send = None
            for stream in streams:
                stream.cancel()

    async def stop(self) -> None:
        await asyncio.gather(*(machine.processes.stop() for machine in self._machines))
        for channel in self._channels.values():
            await channel.close()

    async def _watch(self, engine: StepLoop, step_timeout: float) -> None:
        """Counts ticks, not the clock, so that a pause of the router itself is not held against the shards."""
        scheduler = engine.scheduler
        idle_ticks = 0
        who = "a shard" if len(self._stubs) > 1 else "it"
        while True:
            await asyncio.sleep(TICK)
            self.silence = self.silence + TICK if scheduler.in_flight else 0
            self._load_silence = self._load_silence + TICK if scheduler.pages.loading else 0
            if self.silence > step_timeout:
                message = f"{who} was silent for {step_timeout:g} s (--step-timeout)"
                raise ShardError(grpc.StatusCode.UNAVAILABLE, message)
            if self._load_silence > max(step_timeout, LEAST_LOAD_SECONDS):
                raise ShardError(grpc.StatusCode.UNAVAILABLE, f"a load took over {self._load_silence:.0f} s")
            idle_ticks = 0 if scheduler.in_flight else idle_ticks + 1
            if idle_ticks >= HEARTBEAT_TICKS:
                engine.send_steps(even_empty=True)
                idle_ticks = 0

    async def _ask(self, shard: int, method: str, request: Message, seconds: float) -> Any:
        self._raise_if_dead()
        with _as_shard_errors():
            call = getattr(self._stubs[shard], method)
            return await call(request, timeout=seconds, wait_for_ready=True, metadata=self._credentials)

    async def _blaming(self, shard: int, work: Awaitable[T]) -> T:
        """A shard's death also breaks its peers' collectives. Its exit status says more, and is about to arrive."""
        try:
            return await work
        except ShardError as error:
            if len(self._stubs) == 1 or error.code == grpc.StatusCode.FAILED_PRECONDITION:
                raise
            if error.code == grpc.StatusCode.INTERNAL:
                await asyncio.sleep(3 * TICK)
            raise ShardError(error.code, f"shard {shard}: {error}") from None

    async def _first(self, *work: Awaitable[T]) -> T:
        """The outcome of whichever ends first, unless a process does."""
        tasks = [asyncio.ensure_future(job) for job in work]
        ends: list[asyncio.Future[Any]] = [*tasks, *self._deaths]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                if task.done() and not task.cancelled():
                    return task.result()
            raise ShardError(grpc.StatusCode.UNAVAILABLE, "it was stopped")
        except ShardError as error:
            if error.code == grpc.StatusCode.UNAVAILABLE:  # as above
                await asyncio.wait(self._deaths, timeout=1, return_when=asyncio.FIRST_COMPLETED)
                self._raise_if_dead()
            raise
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())  # one cause is enough

    def _raise_if_dead(self) -> None:
        for death in self._deaths:
            if death.done():
                raise ShardError(grpc.StatusCode.UNAVAILABLE, death.result())


async def _gather(work: Iterable[Awaitable[T]]) -> list[T]:
    tasks = [asyncio.ensure_future(job) for job in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@contextlib.contextmanager
def _as_shard_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise ShardError(error.code(), error.details() or error.code().name) from None
