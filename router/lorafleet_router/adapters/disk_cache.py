"""The ledger of the packed adapter files. The loader writes them; what stays is decided here."""

import asyncio
import contextlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import RequestError, ShardError
from lorafleet_router.executor.supervisor import Supervisor
from lorafleet_router.scheduler.sequence import Adapter

log = logging.getLogger(__name__)
MAX_VERSIONS = 16384


@dataclass(eq=False)
class Version:
    adapter: Adapter
    file_bytes: int
    rank: int
    users: int = 0
    names: set[str] = field(default_factory=set)


class DiskCache:
    def __init__(self, supervisor: Supervisor, limit: int, on_drop: Callable[[Version], None]) -> None:
        self.cached_bytes = self.used_bytes = 0
        self.changed = asyncio.Event()  # for those who wait for room
        self._supervisor = supervisor
        self._limit = limit
        self._on_drop = on_drop
        self._versions: dict[str, Version] = {}
        self._idle: OrderedDict[str, Version] = OrderedDict()  # least recently used first
        self._removals: dict[str, asyncio.Task[None]] = {}
        self._watchers: dict[int, set[str]] = {}

    @property
    def is_full(self) -> bool:
        """Of files that open requests refer to."""
        return self.used_bytes >= self._limit

    def record(self, reply: pb.PrepareReply) -> Version:
        if reply.digest not in self._versions:
            version = Version(Adapter(reply.digest, reply.pages), reply.file_bytes, reply.rank)
            self._versions[reply.digest] = self._idle[reply.digest] = version
            self.cached_bytes += version.file_bytes
        return self._versions[reply.digest]

    def hold(self, version: Version) -> None:
        if not version.users:
            del self._idle[version.adapter.digest]
            self.used_bytes += version.file_bytes
        version.users += 1
        self._trim()

    def release(self, version: Version) -> None:
        version.users -= 1
        if not version.users:
            self._idle[version.adapter.digest] = version
            self.used_bytes -= version.file_bytes
            self.changed.set()
            self._trim()

    def drop(self, version: Version) -> bool:
        """Unless a request, a pin or a load needs it."""
        digest = version.adapter.digest
        scheduler = self._supervisor.engine.scheduler
        if version.users or digest in scheduler.pinned or digest in scheduler.pages.loading:
            return False
        del self._idle[digest], self._versions[digest]
        self.cached_bytes -= version.file_bytes
        self._on_drop(version)
        for removed in self._watchers.values():
            removed.add(digest)
        self._removals[digest] = asyncio.create_task(self._remove(digest))
        return True

    @contextlib.contextmanager
    def watching(self) -> Iterator[set[str]]:
        """The digests whose removal overlaps the block. A file written meanwhile may be gone."""
        removed = set(self._removals)
        self._watchers[id(removed)] = removed
        try:
            yield removed
        finally:
            del self._watchers[id(removed)]

    async def settle(self, digest: str) -> None:
        if digest in self._removals:
            await asyncio.wait([self._removals[digest]])

    def _trim(self) -> None:
        while self.cached_bytes > self._limit or len(self._versions) > MAX_VERSIONS:
            if not any(map(self.drop, self._idle.values())):
                return

    async def _remove(self, digest: str) -> None:
        try:
            await self._supervisor.call("ReleaseAdapter", pb.ReleaseRequest(digest=digest))
        except (ShardError, RequestError) as error:
            log.warning("The packed adapter %s could not be removed: %s", digest, error)
        finally:
            del self._removals[digest]
