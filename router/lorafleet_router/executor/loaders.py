"""Each machine of a group has a loader and a disk cache. An adapter is prepared by all of them alike, or by none."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.message import Message

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import ShardError

Ask = Callable[[str, Message, float], Awaitable[Any]]
ATTEMPTS = 2  # the files may have changed between two machines' reads


class Loaders:
    def __init__(self, machines: Mapping[str, Ask], names: dict[str, str]) -> None:
        """`names` has a name for each packed digest, by which a machine that lost its disk can pack it again."""
        self._machines = machines
        self._names = names

    async def prepare(self, request: pb.PrepareRequest, seconds: float) -> pb.PrepareReply:
        for _ in range(ATTEMPTS):
            replies = await self._ask_all(request, seconds)
            digests = {reply.digest or request.digest for reply in replies if isinstance(reply, pb.PrepareReply)}
            failures = {name: e for name, e in zip(self._machines, replies, strict=True) if isinstance(e, ShardError)}
            if len(digests) == 1 and not failures:
                if digest := digests.pop():
                    self._names[digest] = request.name
                return _merge(replies)
            for digest in digests - self._names.keys() - {""}:
                with contextlib.suppress(ShardError):
                    await self.release(pb.ReleaseRequest(digest=digest), seconds)
            if failures:
                raise _explain(failures, everywhere=not digests)
        raise ShardError(grpc.StatusCode.INTERNAL, "its files are not the same on every machine")

    async def release(self, request: pb.ReleaseRequest, seconds: float) -> None:
        self._names.pop(request.digest, None)
        await asyncio.gather(*(ask("ReleaseAdapter", request, seconds) for ask in self._machines.values()))

    async def _ask_all(self, request: pb.PrepareRequest, seconds: float) -> list[Any]:
        async def one(ask: Ask, stamp: str) -> pb.PrepareReply | ShardError:
            own = pb.PrepareRequest()
            own.CopyFrom(request)
            own.stamp = stamp
            try:
                reply: pb.PrepareReply = await ask("PrepareAdapter", own, seconds)
            except ShardError as error:
                return error
            return reply

        stamps = request.stamp.split() or [""] * len(self._machines)
        return await asyncio.gather(*map(one, self._machines.values(), stamps))


def _merge(replies: list[pb.PrepareReply]) -> pb.PrepareReply:
    """The router keeps one ledger for all shards, so an adapter counts as large as its largest part."""
    merged = pb.PrepareReply()
    merged.CopyFrom(min(replies, key=lambda reply: reply.unchanged))
    merged.stamp = " ".join(reply.stamp for reply in replies)
    merged.pages, merged.file_bytes = (max(getattr(r, size) for r in replies) for size in ("pages", "file_bytes"))
    return merged


def _explain(failures: dict[str, ShardError], everywhere: bool) -> ShardError:
    name, error = min(failures.items(), key=lambda pair: pair[1].code != grpc.StatusCode.UNAVAILABLE)
    if everywhere or error.code == grpc.StatusCode.UNAVAILABLE:
        return error
    code = grpc.StatusCode.INTERNAL if error.code == grpc.StatusCode.NOT_FOUND else error.code
    return ShardError(code, f"on {name or 'the machine of the router'} alone: {error}")
