"""The calls of shard.proto to one shard, as typed methods. Each has a timeout, in seconds, and raises `ShardError`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import Message

from lorafleet_proto import CHANNEL_OPTIONS, RETRY_AFTER_KEY, shard_pb2_grpc
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import ShardError

Credentials = tuple[tuple[str, str], ...]  # a call's metadata, which proves that the caller knows --shard-secret
StepCall: TypeAlias = "grpc.aio.StreamStreamCall[pb.StepRequest, pb.StepReply]"
Reply = TypeVar("Reply", bound=Message)


class ShardClient:
    """The gRPC channel to one shard. A call waits for the shard to listen, since its process may still be starting."""

    def __init__(self, address: str, credentials: Credentials, raise_if_dead: Callable[[], None]) -> None:
        """`raise_if_dead` runs before each call, so that none waits for a shard whose group has lost a process."""
        self.address = address
        self._credentials = credentials
        self._raise_if_dead = raise_if_dead
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = shard_pb2_grpc.ShardStub(self._channel)

    async def connect(self) -> None:
        await self._channel.channel_ready()

    async def close(self) -> None:
        await self._channel.close()

    async def info(self, timeout: float) -> pb.InfoReply:
        return await self._call(self._stub.Info, pb.InfoRequest(), timeout)

    async def open_rendezvous(self, timeout: float) -> pb.OpenReply:
        return await self._call(self._stub.OpenMeeting, pb.OpenRequest(), timeout)

    async def join(self, rendezvous: str, timeout: float) -> pb.JoinReply:
        return await self._call(self._stub.Join, pb.JoinRequest(meeting=rendezvous), timeout)

    async def probe(self, capacity: pb.Capacity, timeout: float) -> pb.ProbeReply:
        return await self._call(self._stub.Probe, capacity, timeout)

    async def allocate(self, capacity: pb.Capacity, timeout: float) -> pb.AllocateReply:
        return await self._call(self._stub.Allocate, capacity, timeout)

    async def prepare_adapter(self, request: pb.PrepareRequest, timeout: float) -> pb.PrepareReply:
        return await self._call(self._stub.PrepareAdapter, request, timeout)

    async def ping_loader(self, timeout: float) -> pb.PingReply:
        return await self._call(self._stub.PingLoader, pb.PingRequest(), timeout)

    async def release_adapter(self, digest: str, timeout: float) -> pb.ReleaseReply:
        return await self._call(self._stub.ReleaseAdapter, pb.ReleaseRequest(digest=digest), timeout)

    async def list_adapters(self, request: pb.ListRequest, timeout: float) -> pb.ListReply:
        return await self._call(self._stub.ListAdapters, request, timeout)

    async def load_vocabulary(self, vocabulary: pb.Vocabulary, timeout: float) -> pb.GrammarReply:
        return await self._call(self._stub.LoadVocabulary, vocabulary, timeout)

    async def prepare_grammar(self, grammar: pb.Grammar, timeout: float) -> pb.GrammarReply:
        return await self._call(self._stub.PrepareGrammar, grammar, timeout)

    def open_step_stream(self) -> StepCall:
        call: StepCall = self._stub.Step(metadata=self._credentials)
        return call

    async def _call(self, method: Any, request: Message, timeout: float) -> Reply:
        self._raise_if_dead()
        with as_shard_errors():
            reply: Reply = await method(request, timeout=timeout, wait_for_ready=True, metadata=self._credentials)
            return reply


@contextlib.contextmanager
def as_shard_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        trailers = error.trailing_metadata()
        retry_after = int(trailers.get(RETRY_AFTER_KEY) or 1) if trailers else 1
        raise ShardError(error.code(), error.details() or error.code().name, retry_after) from None
