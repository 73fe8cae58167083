"""Each node of a group has a loader and a disk cache. An adapter is prepared by all of them alike, or by none."""

import asyncio
import contextlib
from collections.abc import Container, Mapping

import grpc
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import ShardError
from lorafleet_router.executor.shard_client import ShardClient

DISK_FULL_RETRY_SECONDS = 10  # each attempt reads the whole adapter


class _FilesDiffer(ShardError):
    """The nodes packed different digests, perhaps only because the files changed between their reads."""


class DiskFullError(ShardError):
    """A packed file does not fit into the disk of a node's --cache-dir."""

    def __init__(self, lacking_bytes: int, node: str = "") -> None:
        where = f" on {node}" if node else ""
        message = f"the disk of --cache-dir{where} is full, and lacks {lacking_bytes:,} bytes"
        super().__init__(grpc.StatusCode.RESOURCE_EXHAUSTED, message, DISK_FULL_RETRY_SECONDS)
        self.lacking_bytes = lacking_bytes


class Loaders:
    """The loaders of all nodes, as if they were one."""

    def __init__(self, first_shards: Mapping[str, ShardClient]) -> None:
        """`first_shards` has, by each node's name, the shard that passes calls on to the node's loader."""
        self._first_shards = first_shards

    @retry(retry=retry_if_exception_type(_FilesDiffer), stop=stop_after_attempt(2), reraise=True)
    async def prepare(
        self, request: pb.PrepareRequest, known_digests: Container[str], timeout: float
    ) -> pb.PrepareReply:
        """Has every node pack the adapter, and checks that they all got the same digest.

        After a failure, what some nodes did pack is removed again, unless it is among the `known_digests`.
        """
        # A stamp tells whether a node's copy of the files has changed. The request has one for each node.
        stamps = request.stamp.split() or [""] * len(self._first_shards)
        shards = zip(self._first_shards.values(), stamps, strict=False)
        outcomes = await asyncio.gather(*(_prepare_on(shard, request, stamp, timeout) for shard, stamp in shards))
        replies = [outcome for outcome in outcomes if isinstance(outcome, pb.PrepareReply)]
        by_node = zip(self._first_shards, outcomes, strict=True)
        failures = {node: outcome for node, outcome in by_node if isinstance(outcome, ShardError)}
        digests = {reply.digest or request.digest for reply in replies}
        if len(digests) == 1 and not failures:
            return _merge(replies)

        for digest in digests:
            if digest and digest not in known_digests:
                with contextlib.suppress(ShardError):
                    await self.release(digest, timeout)
        if failures:
            raise _explain(failures, everywhere=not replies)
        raise _FilesDiffer(grpc.StatusCode.INTERNAL, "its files are not the same on every machine")

    async def ping(self, timeout: float) -> None:
        await asyncio.gather(*(shard.ping_loader(timeout) for shard in self._first_shards.values()))

    async def release(self, digest: str, timeout: float) -> None:
        await asyncio.gather(*(shard.release_adapter(digest, timeout) for shard in self._first_shards.values()))


async def _prepare_on(
    shard: ShardClient, request: pb.PrepareRequest, stamp: str, timeout: float
) -> pb.PrepareReply | ShardError:
    """Returns an error instead of raising it, so that the other nodes' calls finish too."""
    node_request = pb.PrepareRequest()
    node_request.CopyFrom(request)
    node_request.stamp = stamp
    try:
        reply = await shard.prepare_adapter(node_request, timeout)
    except ShardError as error:
        return error
    return DiskFullError(reply.lacking_bytes) if reply.disk_full else reply


def _merge(replies: list[pb.PrepareReply]) -> pb.PrepareReply:
    """One reply for the group. An adapter gets the same pages on all shards, so its largest size counts."""
    merged = pb.PrepareReply()
    merged.CopyFrom(min(replies, key=lambda reply: reply.unchanged))  # a full reply, if any node gave one
    merged.stamp = " ".join(reply.stamp for reply in replies)
    merged.pages = max(reply.pages for reply in replies)
    merged.file_bytes = max(reply.file_bytes for reply in replies)
    merged.lacking_bytes = max(reply.lacking_bytes for reply in replies)
    merged.slow_source = any(reply.slow_source for reply in replies)
    return merged


def _explain(failures: dict[str, ShardError], everywhere: bool) -> ShardError:
    """One error for the group. A dead shard goes first, since the caller then tries again after the restart."""
    for error in failures.values():
        if error.code == grpc.StatusCode.UNAVAILABLE:
            return error
    node, error = next(iter(failures.items()))
    if isinstance(error, DiskFullError):
        return DiskFullError(error.lacking_bytes, node)
    if everywhere:
        return error
    # An adapter that only some nodes lack does exist, so the client must not get a 404.
    code = grpc.StatusCode.INTERNAL if error.code == grpc.StatusCode.NOT_FOUND else error.code
    return ShardError(code, f"on {node or 'the machine of the router'} alone: {error}", error.retry_after)
