"""Decides which packed adapter files stay on disk. The loaders write them, and remove those that are evicted here."""

import asyncio
import contextlib
import logging
from collections import Counter, OrderedDict
from collections.abc import Iterator

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.adapters.registry import AdapterRegistry, AdapterVersion
from lorafleet_router.errors import RequestError, ShardError
from lorafleet_router.executor.executor import Executor

log = logging.getLogger(__name__)
MAX_VERSIONS = 16384  # however small their files are, since the router keeps a record of each


class DiskCache:
    """An LRU cache over the registry's versions, limited by --adapter-cache-size. A version that is held stays."""

    def __init__(self, registry: AdapterRegistry, executor: Executor, limit_bytes: int) -> None:
        self.cached_bytes = 0
        self.used_bytes = 0  # of the versions that are held
        self.changed = asyncio.Event()  # for those who wait for room
        self._registry = registry
        self._executor = executor
        self._limit_bytes = limit_bytes
        self._holders = Counter[AdapterVersion]()
        self._idle: OrderedDict[AdapterVersion, None] = OrderedDict()  # least recently used first
        self._removals: dict[str, asyncio.Task[None]] = {}  # those under way, by digest
        self._watchers: dict[int, set[str]] = {}  # see `watch_removals`

    @property
    def is_full(self) -> bool:
        """Whether the files that open requests hold fill the cache, so that evicting cannot make room."""
        return self.used_bytes >= self._limit_bytes

    def add(self, source_name: str, packed: pb.PrepareReply) -> AdapterVersion:
        """Takes note of a file that the loaders have written."""
        is_new = packed.digest not in self._registry.digests
        version = self._registry.add_version(source_name, packed)
        if is_new:
            self._idle[version] = None
            self.cached_bytes += version.file_bytes
        return version

    def hold(self, version: AdapterVersion) -> None:
        """Keeps the version on disk until a matching `release`."""
        if not self._holders[version]:
            del self._idle[version]
            self.used_bytes += version.file_bytes
        self._holders[version] += 1
        self._trim()

    def release(self, version: AdapterVersion) -> None:
        self._holders[version] -= 1
        if not self._holders[version]:
            del self._holders[version]
            self._idle[version] = None
            self.used_bytes -= version.file_bytes
            self.changed.set()
            self._trim()

    def evict(self, version: AdapterVersion) -> bool:
        """Has the file removed. Returns False instead if a request, a pin or a copy to the device needs it."""
        if self._holders[version] or self._registry.device_needs_file(version):
            return False
        del self._idle[version]
        self.cached_bytes -= version.file_bytes
        self._registry.remove_version(version)
        for removed in self._watchers.values():
            removed.add(version.digest)
        self._removals[version.digest] = asyncio.create_task(self._remove_file(version.digest))
        return True

    @contextlib.contextmanager
    def watch_removals(self) -> Iterator[set[str]]:
        """Collects the digests whose removal overlaps the block. If the block wrote such a file, it may be gone."""
        removed = set(self._removals)
        self._watchers[id(removed)] = removed
        try:
            yield removed
        finally:
            del self._watchers[id(removed)]

    async def wait_for_removal(self, digest: str) -> None:
        if digest in self._removals:
            await asyncio.wait([self._removals[digest]])

    def _trim(self) -> None:
        while self.cached_bytes > self._limit_bytes or len(self._registry.digests) > MAX_VERSIONS:
            victim = next((version for version in self._idle if not self._registry.device_needs_file(version)), None)
            if victim is None:
                return
            self.evict(victim)

    async def _remove_file(self, digest: str) -> None:
        try:
            await self._executor.release_adapter(digest)
        except (ShardError, RequestError) as error:
            log.warning("The packed adapter %s could not be removed: %s", digest, error)
        finally:
            del self._removals[digest]
