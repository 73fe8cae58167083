"""The shards of one model (its tensor-parallel ranks), as if they were one. A call ends at once if any process dies."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Container, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import grpc

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import ShardError
from lorafleet_router.executor.loaders import Loaders
from lorafleet_router.executor.shard_client import Credentials, ShardClient
from lorafleet_router.executor.step_loop import StepLoop
from lorafleet_router.executor.step_stream import StepStream

JOIN_SECONDS = 180  # for the router to reach the shards, and for them to find each other
PEER_EXIT_SECONDS = 0.3  # to wait, after a shard's internal error, in case another shard's death was its cause
T = TypeVar("T")


class NodeProcesses(Protocol):
    """The shard processes of one node, on this machine or on another."""

    pids: list[int]
    death: "asyncio.Future[str]"  # how the first of them to die ended

    async def stop(self) -> None: ...


class Node(NamedTuple):
    """One machine's part of a group."""

    name: str  # its --shard-address; empty for the router's own machine
    addresses: list[str]  # of its shards
    processes: NodeProcesses


class ShardGroup:
    """One set of shard processes, from their start to the first failure. A restart makes a new group."""

    def __init__(self, nodes: Sequence[Node], credentials: Credentials) -> None:
        self.pids = [pid for node in nodes for pid in node.processes.pids]
        self._nodes = nodes
        self._deaths = [node.processes.death for node in nodes]
        self._shards_by_node = {
            node.name: [ShardClient(address, credentials, self._raise_if_dead) for address in node.addresses]
            for node in nodes
        }
        self._shards = [shard for shards in self._shards_by_node.values() for shard in shards]
        # A node's loader is reached through its first shard.
        self._loaders = Loaders({name: shards[0] for name, shards in self._shards_by_node.items()})
        self._stream: StepStream | None = None

    @property
    def silent_seconds(self) -> float:
        """For how long a step's result has been due."""
        return self._stream.silent_seconds if self._stream else 0

    # Start and end

    async def connect(self) -> None:
        """Checks that remote shards can be reached: a firewall may let through a node's own port and not theirs."""
        deadline = asyncio.get_running_loop().time() + JOIN_SECONDS
        remote = [shard for name, shards in self._shards_by_node.items() if name for shard in shards]
        for shard in remote:
            try:
                async with asyncio.timeout_at(deadline):
                    await self._unless_dead(shard.connect())
            except TimeoutError:
                raise ShardError(
                    grpc.StatusCode.FAILED_PRECONDITION,
                    f"the shard at {shard.address} cannot be reached; "
                    "the router must reach its machine on any TCP port",
                ) from None

    async def info(self, timeout: float) -> list[pb.InfoReply]:
        return await self._on_all_shards(lambda shard: shard.info(timeout))

    async def join(self) -> None:
        """Lets the shards find each other (torch.distributed's rendezvous): by a file on one node, or else by TCP."""
        if len(self._shards) == 1:
            return
        rendezvous = uuid.uuid4().hex
        if len(self._nodes) > 1:
            opened = await self._unless_dead(self._shards[0].open_rendezvous(JOIN_SECONDS))
            host = self._nodes[0].name.rpartition(":")[0]
            rendezvous = f"{host}:{opened.port}"
        try:
            await self._on_all_shards(lambda shard: shard.join(rendezvous, JOIN_SECONDS))
        except ShardError as error:
            if len(self._nodes) == 1 or error.code == grpc.StatusCode.UNAVAILABLE:
                raise
            raise ShardError(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the shards did not find each other at {rendezvous}. Every machine must reach that host, and the "
                "others, on any port; GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME choose the interface. "
                f"The cause: {error}",
            ) from None

    async def probe(self, capacity: pb.Capacity, timeout: float) -> list[pb.ProbeReply]:
        return await self._on_all_shards(lambda shard: shard.probe(capacity, timeout))

    async def allocate(self, capacity: pb.Capacity, timeout: float) -> list[pb.AllocateReply]:
        return await self._on_all_shards(lambda shard: shard.allocate(capacity, timeout))

    async def stop(self) -> None:
        await asyncio.gather(*(node.processes.stop() for node in self._nodes))
        for shard in self._shards:
            await shard.close()

    # Adapters and grammars

    async def prepare_adapter(
        self, request: pb.PrepareRequest, known_digests: Container[str], timeout: float
    ) -> pb.PrepareReply:
        return await self._unless_dead(self._loaders.prepare(request, known_digests, timeout))

    async def ping_loaders(self, timeout: float) -> None:
        await self._unless_dead(self._loaders.ping(timeout))

    async def release_adapter(self, digest: str, timeout: float) -> None:
        await self._unless_dead(self._loaders.release(digest, timeout))

    async def list_adapters(self, request: pb.ListRequest, timeout: float) -> pb.ListReply:
        return await self._unless_dead(self._shards[0].list_adapters(request, timeout))

    async def load_vocabulary(self, vocabulary: pb.Vocabulary, timeout: float) -> pb.GrammarReply:
        return await self._unless_dead(self._shards[0].load_vocabulary(vocabulary, timeout))

    async def prepare_grammar(self, grammar: pb.Grammar, timeout: float) -> pb.GrammarReply:
        """Only the first shard samples, so only it needs the grammar."""
        return await self._unless_dead(self._shards[0].prepare_grammar(grammar, timeout))

    # Steps

    async def run_steps(self, step_loop: StepLoop, step_timeout: float) -> None:
        """Runs the loop's steps until a shard fails, and raises why."""
        stream = self._stream = StepStream(self._shards, step_loop)
        ranks = range(len(self._shards))
        writers = [stream.write(rank) for rank in ranks]
        readers = [self._naming_the_shard(rank, stream.read(rank)) for rank in ranks]
        step_loop.send = stream.send
        try:
            await self._unless_dead(*writers, *readers, step_loop.run(), stream.watch(step_timeout))
        finally:
            step_loop.send = None
            stream.close()

    # Failures

    async def _on_all_shards(self, call: Callable[[ShardClient], Awaitable[T]]) -> list[T]:
        """The first failure ends all calls, since the others may wait for that shard for ever."""

        async def on_one(rank: int) -> T:
            return await self._naming_the_shard(rank, call(self._shards[rank]))

        async def on_all() -> list[T]:
            tasks = [asyncio.create_task(on_one(rank)) for rank in range(len(self._shards))]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        return await self._unless_dead(on_all())

    async def _naming_the_shard(self, rank: int, work: Awaitable[T]) -> T:
        """Says in an error which shard it came from, if there are several."""
        try:
            return await work
        except ShardError as error:
            if len(self._shards) == 1 or error.code == grpc.StatusCode.FAILED_PRECONDITION:
                raise
            if error.code == grpc.StatusCode.INTERNAL:
                # A shard's death also breaks its peers' collectives. Its exit status is the better error, and the wait
                # lets `_unless_dead` see that first.
                await asyncio.sleep(PEER_EXIT_SECONDS)
            raise ShardError(error.code, f"shard {rank}: {error}") from None

    async def _unless_dead(self, *work: Awaitable[T]) -> T:
        """The outcome of whichever work ends first. If a process dies before that, raises how it died."""
        tasks = [asyncio.ensure_future(job) for job in work]
        ends: list[asyncio.Future[Any]] = [*tasks, *self._deaths]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                if task.done() and not task.cancelled():
                    return task.result()
            raise ShardError(grpc.StatusCode.UNAVAILABLE, "it was stopped")
        except ShardError as error:
            if error.code == grpc.StatusCode.UNAVAILABLE:
                # A connection breaks a moment before its process's exit status arrives, which is the better error.
                await asyncio.wait(self._deaths, timeout=1, return_when=asyncio.FIRST_COMPLETED)
                self._raise_if_dead()
            raise
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(_discard_outcome)

    def _raise_if_dead(self) -> None:
        for death in self._deaths:
            if death.done():
                raise ShardError(grpc.StatusCode.UNAVAILABLE, death.result())


def _discard_outcome(task: "asyncio.Future[Any]") -> None:
    """Marks a task's exception as read, or asyncio would log it. One cause of a failure is enough."""
    if not task.cancelled():
        task.exception()
