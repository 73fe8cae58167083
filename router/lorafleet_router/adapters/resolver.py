"""From an adapter's source name to its current version on disk. The loaders do the reading; the registry remembers.

Nothing watches the files. Once a version's `trusted_until` has passed, the next request has the loader compare its
stamp with the files' (`Loader.prepare`, in the shard's package). If they differ, the loader packs a new version. The
old one goes on serving in three cases:

- the files have not settled, since they may still be being written. The loader decides that;
- the check takes longer than RECHECK_WAIT_SECONDS (`_hold_current`);
- the new files are broken, out of reach or only just gone (`_last_good_version`).
"""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path

import grpc
from tenacity import retry, retry_if_exception_type

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.adapters.disk_cache import DiskCache
from lorafleet_router.adapters.names import not_found
from lorafleet_router.adapters.registry import AdapterRegistry, ResolvedAdapter
from lorafleet_router.errors import RequestError, ShardError, quoted
from lorafleet_router.executor.executor import CALL_SECONDS, Executor
from lorafleet_router.telemetry.histogram import Histogram
from lorafleet_router.text.chat_config import ChatConfig

log = logging.getLogger(__name__)

RECHECK_AFTER_FAILURE_SECONDS = 1  # before files that are broken or out of reach are checked again
MISSING_SECONDS = 3  # a folder that was there this recently may be in the middle of being replaced
RECHECK_WAIT_SECONDS = 3  # if the check of a known adapter takes longer, requests go ahead with the known version
PREPARES_AT_ONCE = 8  # of adapters that are not on disk yet


class _RemovedMeanwhile(Exception):
    """The disk cache was removing a file just when the loaders wrote or found it."""


@dataclass
class Lookup:
    """One check of a source name, shared by all who wait for it. Its result is held on disk until all have seen it."""

    task: "asyncio.Task[ResolvedAdapter | None]"
    references: int = 1  # the waiters, and the task itself
    began: float = field(default_factory=time.monotonic)

    @property
    def has_waiters(self) -> bool:
        """Whether any request still waits for it. This is right only while the task runs, as that is one reference."""
        return self.references > 1


class AdapterResolver:
    """Fetches an adapter at its first use, and checks its source again whenever the last check has expired."""

    def __init__(
        self,
        *,
        registry: AdapterRegistry,
        cache: DiskCache,
        executor: Executor,
        read_chat_config: Callable[[pb.PrepareReply], ChatConfig],
        base_model: str,
    ) -> None:
        self.read_seconds = Histogram()  # from the source to the disk cache
        self._registry = registry
        self._cache = cache
        self._executor = executor
        self._read_chat_config = read_chat_config
        self._base_model = base_model
        self._lookups: dict[str, Lookup] = {}  # those under way, by source name
        self._prepare_slots = asyncio.Semaphore(PREPARES_AT_ONCE)
        self._waiting_for_room = asyncio.Lock()  # held by a new adapter while it waits for room in the disk cache

    @contextlib.asynccontextmanager
    async def use(self, source_name: str, shown_as: str, digest: str = "") -> AsyncIterator[ResolvedAdapter]:
        """The current version, or the one with that digest. Errors call the adapter `shown_as`, as the client did.

        The version stays on disk until the block ends, so a request keeps it even through a restart of the shards.
        """
        try:
            resolved = await self._hold_current(source_name)
        except ShardError as error:
            raise _explain(shown_as, error) from None
        with contextlib.ExitStack() as held:
            held.callback(self._cache.release, resolved.version)
            if digest and digest != resolved.version.digest:
                earlier = self._registry.resolved(source_name, digest)
                if not earlier:
                    message = f"this server lacks that version of {quoted(shown_as)}; it has {resolved.version.digest}"
                    raise RequestError(404, message, "model", "version_not_found")
                self._cache.hold(earlier.version)
                held.callback(self._cache.release, earlier.version)
                resolved = earlier
            yield resolved

    async def _hold_current(self, source_name: str) -> ResolvedAdapter:
        """The current version, after a check of its source if one is due. The caller must release it in the cache."""
        if self._registry.resolved(source_name) and self._waiting_for_room.locked():
            # Requests for known adapters queue behind the new one, or they could keep the cache full for ever.
            async with self._waiting_for_room:
                pass
        resolved = self._registry.resolved(source_name)
        while not resolved or time.monotonic() >= resolved.trusted_until:
            lookup = self._lookups.get(source_name) or self._start_lookup(source_name)
            lookup.references += 1
            try:
                timeout = None
                if resolved and not resolved.must_reread:
                    timeout = max(0, lookup.began + RECHECK_WAIT_SECONDS - time.monotonic())
                await asyncio.wait([lookup.task], timeout=timeout)
                resolved = lookup.task.result() if lookup.task.done() else self._registry.resolved(source_name)
                if resolved:
                    self._cache.hold(resolved.version)
                    return resolved
            finally:
                self._leave(lookup)
        self._cache.hold(resolved.version)
        return resolved

    def _start_lookup(self, source_name: str) -> Lookup:
        lookup = self._lookups[source_name] = Lookup(asyncio.create_task(self._look_up(source_name)))
        lookup.task.add_done_callback(lambda _: self._leave(lookup))
        return lookup

    def _leave(self, lookup: Lookup) -> None:
        """Drops one reference to a lookup. The last one releases the version that the lookup held on disk."""
        lookup.references -= 1
        self._cache.changed.set()  # a lookup that waits for room may have lost its last waiter
        task = lookup.task
        if lookup.references or task.cancelled() or task.exception():
            return
        if resolved := task.result():
            self._cache.release(resolved.version)

    async def _look_up(self, source_name: str) -> ResolvedAdapter | None:
        """Returns the version, held for the waiters; or None if all of them left before it could be fetched."""
        try:
            if self._registry.resolved(source_name):
                resolved: ResolvedAdapter | None = await self._prepare(source_name)
            else:
                resolved = await self._prepare_new(source_name, self._lookups[source_name])
        except ShardError as error:
            resolved = self._last_good_version(source_name, error)
            if not resolved:
                self._registry.forget(source_name)
                if error.code != grpc.StatusCode.NOT_FOUND:
                    log.warning("Adapter %s cannot be served: %r", quoted(source_name), str(error))
                raise
        finally:
            del self._lookups[source_name]
        if resolved:
            self._cache.hold(resolved.version)
        return resolved

    async def _prepare_new(self, source_name: str, lookup: Lookup) -> ResolvedAdapter | None:
        # Finding it comes first, so that a misspelt name, or one whose source hangs, holds up no other adapter.
        await self._executor.prepare_adapter(pb.PrepareRequest(name=source_name, find_only=True))
        if self._cache.is_full:
            log.warning("Adapter %s waits for room in the disk cache; raise --adapter-cache-size", quoted(source_name))
        async with self._prepare_slots:
            async with self._waiting_for_room:
                while self._cache.is_full and lookup.has_waiters:
                    self._cache.changed.clear()
                    await self._cache.changed.wait()
            return await self._prepare(source_name) if lookup.has_waiters else None

    @retry(retry=retry_if_exception_type(_RemovedMeanwhile))
    async def _prepare(self, source_name: str) -> ResolvedAdapter:
        """Has the loaders check the files, and pack them if they have changed."""
        began = time.monotonic()
        known = self._registry.resolved(source_name)
        request = pb.PrepareRequest(name=source_name, max_pages=self._executor.budget.capacity.pages)
        if known:
            request.sources.extend(known.sources)
            if not self._registry.take_must_reread(known):
                request.stamp = known.stamp
                request.digest = known.version.digest
        with self._cache.watch_removals() as removed:
            reply = await self._executor.prepare_adapter(request, self._registry.digests)
        if (digest := reply.digest or request.digest) in removed:
            await self._cache.wait_for_removal(digest)
            raise _RemovedMeanwhile
        resolved = known if known and reply.unchanged else self._register(source_name, reply, began)
        self._registry.mark_checked(source_name, resolved, began, reply)
        return resolved

    def _register(self, source_name: str, reply: pb.PrepareReply, began: float) -> ResolvedAdapter:
        """Makes what the loaders have packed the current version of the source name."""
        version = self._cache.add(source_name, reply)
        try:
            chat_config = self._read_chat_config(reply)
        except ValueError as error:
            if not version.resolved_as:
                self._cache.evict(version)
            raise ShardError(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None
        log.info("Adapter %s has digest %s and takes %d pages", quoted(source_name), reply.digest, reply.pages)
        # A folder of the Hub's cache has the model's name after two hyphens.
        if reply.base_name and Path(self._base_model).name not in re.split("/|--", reply.base_name):
            log.warning("Adapter %s says that it was trained on %r", quoted(source_name), reply.base_name)
        ended = time.monotonic()
        self.read_seconds.observe(ended - began)
        resolved = ResolvedAdapter(
            version=version,
            chat_config=chat_config,
            stamp=reply.stamp,
            sources=tuple(reply.sources),
            source_read=(began, ended),
        )
        self._registry.set_current(source_name, resolved)
        return resolved

    def _last_good_version(self, source_name: str, error: ShardError) -> ResolvedAdapter | None:
        """While an adapter's files are broken, half written or out of reach, its last good version goes on serving."""
        resolved = self._registry.resolved(source_name)
        now = time.monotonic()
        missing = error.code == grpc.StatusCode.NOT_FOUND
        if not resolved or (missing and now - resolved.last_seen > MISSING_SECONDS):
            return None
        if resolved.update_error != str(error):
            log.warning("Adapter %s stays at its last good version: %r", quoted(source_name), str(error))
        self._registry.mark_failed(
            resolved,
            str(error),
            last_seen=resolved.last_seen if missing else now,
            trusted_until=now + max(RECHECK_AFTER_FAILURE_SECONDS, error.retry_after),
        )
        return resolved


def _explain(name: str, error: ShardError) -> RequestError:
    if error.code == grpc.StatusCode.NOT_FOUND:
        return not_found(name)
    if error.code == grpc.StatusCode.INVALID_ARGUMENT:
        return RequestError(400, f"adapter {quoted(name)} cannot be served: {error}", "model", "invalid_adapter")
    timed_out = error.code == grpc.StatusCode.DEADLINE_EXCEEDED
    reason = f"reading it took over {CALL_SECONDS} s" if timed_out else error
    message = f"adapter {quoted(name)} could not be prepared: {reason}"
    return RequestError(503, message, "model", "adapter_unavailable", retry_after=error.retry_after)
