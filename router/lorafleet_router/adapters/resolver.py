"""From an adapter's name in the sources to its current version."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.adapters.disk_cache import DiskCache, Version
from lorafleet_router.errors import RequestError, ShardError, quoted
from lorafleet_router.executor import supervisor as supervision
from lorafleet_router.executor.step_loop import Period
from lorafleet_router.telemetry.histogram import Histogram
from lorafleet_router.text.chat_config import ChatConfig

log = logging.getLogger(__name__)

RETRY_SECONDS = 1  # before files that are broken or out of reach are looked at again
MISSING_SECONDS = 3  # a folder that was there this recently may be in the middle of being replaced
RECHECK_PATIENCE = 3  # seconds that requests wait for a look at a known adapter before they take the version in hand
PREPARES_AT_ONCE = 8


@dataclass
class Named:
    version: Version
    chat_config: ChatConfig
    stamp: str
    sources: tuple[int, ...]
    urgent: bool = False  # the next look takes the files as they are, settled or not
    trusted_until: float = 0
    found: float = 0  # when its folder was last seen
    problem: str = ""  # with the files that should have replaced it
    read: Period = (0, 0)  # when it was fetched and packed


@dataclass
class Lookup:
    """One look at a name, shared by all who wait for it. Its result is held until the last has seen it."""

    task: "asyncio.Task[Named | None]"
    interested: int = 1  # the waiters, and the task itself
    began: float = field(default_factory=time.monotonic)


class Adapters:
    def __init__(
        self,
        supervisor: supervision.Supervisor,
        chat_config: Callable[[pb.PrepareReply], ChatConfig],
        cache_bytes: int,
        model: str,
    ) -> None:
        self.cache = DiskCache(supervisor, cache_bytes, self._forget_all)
        self.read_seconds = Histogram()
        self._supervisor = supervisor
        self._conventions = chat_config
        self._model = model
        self._names: dict[str, Named] = {}  # earlier versions are here too, as "name\ndigest"
        self._lookups: dict[str, Lookup] = {}
        self._turns = asyncio.Semaphore(PREPARES_AT_ONCE)
        self._door = asyncio.Lock()
        self._listings: dict[int, asyncio.Task[pb.ListReply]] = {}

    @contextlib.asynccontextmanager
    async def use(self, name: str, shown: str, digest: str = "") -> AsyncIterator[Named]:
        """The version stays on disk until the block ends, so a request keeps it even through a restart.

        Errors call the adapter `shown`, as the client did.
        """
        try:
            named = current = await self._current(name)
        except ShardError as error:
            raise _explain(shown, error) from None
        with contextlib.ExitStack() as held:
            held.callback(self.cache.release, current.version)
            if digest and digest != current.version.adapter.digest:
                if (key := f"{name}\n{digest}") not in self._names:
                    message = (
                        f"this server lacks that version of {quoted(shown)}; it has {current.version.adapter.digest}"
                    )
                    raise RequestError(404, message, "model", "version_not_found")
                named = self._names[key]
                self.cache.hold(named.version)
                held.callback(self.cache.release, named.version)
            yield named

    def known(self, name: str) -> Named | None:
        return self._names.get(name)

    def distrust(self, name: str) -> None:
        """The next use reads the files as they are now, settled or not."""
        if named := self._names.get(name):
            named.trusted_until = 0
            named.urgent = True

    def unload(self, name: str) -> bool:
        """False if it was not loaded."""
        if not (named := self._names.get(name)):
            return False
        self._forget(name)
        if not named.version.names and self.cache.drop(named.version):
            self._supervisor.engine.scheduler.pages.evict(named.version.adapter.digest)
        return True

    async def names(self, limit: int = 0) -> list[str]:
        if limit not in self._listings or self._listings[limit].done():
            call = self._supervisor.call("ListAdapters", pb.ListRequest(limit=limit))
            self._listings[limit] = asyncio.create_task(call)
        try:
            reply = await asyncio.shield(self._listings[limit])
        except ShardError as error:
            raise RequestError(503, f"the adapters cannot be listed: {error}") from None
        for problem in reply.problems:
            log.warning("The adapters of one source cannot be listed: %s", problem)
        return list(reply.names)

    async def _current(self, name: str) -> Named:
        """Returns the version held."""
        if name in self._names and self._door.locked():  # a cold one waits for room; popular ones must not keep it full
            async with self._door:
                pass
        named = self._names.get(name)
        while not named or time.monotonic() >= named.trusted_until:
            lookup = self._lookups.get(name) or self._start_lookup(name)
            lookup.interested += 1
            try:
                patience = (
                    max(0, lookup.began + RECHECK_PATIENCE - time.monotonic()) if named and not named.urgent else None
                )
                await asyncio.wait([lookup.task], timeout=patience)
                if named := lookup.task.result() if lookup.task.done() else self._names.get(name):
                    self.cache.hold(named.version)
                    return named
            finally:
                self._leave(lookup)
        self.cache.hold(named.version)
        return named

    def _start_lookup(self, name: str) -> Lookup:
        lookup = self._lookups[name] = Lookup(asyncio.create_task(self._look_up(name)))
        lookup.task.add_done_callback(lambda _: self._leave(lookup))
        return lookup

    def _leave(self, lookup: Lookup) -> None:
        lookup.interested -= 1
        self.cache.changed.set()
        task = lookup.task
        if not lookup.interested and not task.cancelled() and not task.exception() and (named := task.result()):
            self.cache.release(named.version)

    async def _look_up(self, name: str) -> Named | None:
        """Returns the version held, or None if everyone left before its turn came."""
        lookup = self._lookups[name]
        named = None
        try:
            if name in self._names:
                named = await self._prepare(name)
            else:
                # A misspelt name, or one whose source hangs, must hold neither a turn nor the door.
                await self._supervisor.call("PrepareAdapter", pb.PrepareRequest(name=name, find_only=True))
                if self.cache.is_full:
                    log.warning("Adapter %s waits for room in the disk cache; raise --adapter-cache-size", quoted(name))
                async with self._turns:
                    async with self._door:
                        while self.cache.is_full and lookup.interested > 1:
                            self.cache.changed.clear()
                            await self.cache.changed.wait()
                    named = await self._prepare(name) if lookup.interested > 1 else None
        except ShardError as error:
            if not (named := self._fall_back(name, error)):
                self._forget(name)
                if error.code != grpc.StatusCode.NOT_FOUND:
                    log.warning("Adapter %s cannot be served: %r", quoted(name), str(error))
                raise
        finally:
            del self._lookups[name]
        if named:
            self.cache.hold(named.version)
        return named

    async def _prepare(self, name: str) -> Named:
        while True:
            known = self._names.get(name)
            began = time.monotonic()
            request = pb.PrepareRequest(name=name, max_pages=self._supervisor.budget.capacity.pages)
            if known:
                request.sources.extend(known.sources)
                if not known.urgent:
                    request.stamp, request.digest = known.stamp, known.version.adapter.digest
                known.urgent = False
            with self.cache.watching() as removed:
                reply: pb.PrepareReply = await self._supervisor.call("PrepareAdapter", request)
            if (digest := reply.digest or request.digest) not in removed:
                break
            await self.cache.settle(digest)
        named = known if known and reply.unchanged else self._record(name, reply)
        if named is not known:
            named.read = began, time.monotonic()
            self.read_seconds.observe(named.read[1] - began)
        named.found, named.trusted_until = began, began + reply.trust_seconds
        named.problem = "" if reply.stamp == named.stamp else named.problem
        return named

    def _record(self, name: str, reply: pb.PrepareReply) -> Named:
        version = self.cache.record(reply)
        old = self._names.get(name)
        try:
            named = Named(version, self._conventions(reply), reply.stamp, tuple(reply.sources))
        except ValueError as error:
            if not version.names:
                self.cache.drop(version)
            raise ShardError(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None
        log.info("Adapter %s has digest %s and takes %d pages", quoted(name), reply.digest, reply.pages)
        # A folder of the Hub's cache has the model's name after two hyphens.
        if reply.base_name and Path(self._model).name not in re.split("/|--", reply.base_name):
            log.warning("Adapter %s says that it was trained on %r", quoted(name), reply.base_name)
        self._forget(name)
        self._forget(f"{name}\n{reply.digest}")
        if old and old.version is not version:  # it can still be asked for by digest, until the cache drops it
            self._remember(f"{name}\n{old.version.adapter.digest}", old)
        self._remember(name, named)
        return named

    def _fall_back(self, name: str, error: ShardError) -> Named | None:
        """While an adapter's files are broken, half written or out of reach, its last good version goes on serving."""
        named = self._names.get(name)
        now = time.monotonic()
        missing = error.code == grpc.StatusCode.NOT_FOUND
        if not named or (missing and now - named.found > MISSING_SECONDS):
            return None
        if named.problem != str(error):
            log.warning("Adapter %s stays at its last good version: %r", quoted(name), str(error))
        named.trusted_until, named.found, named.problem = (
            now + RETRY_SECONDS,
            named.found if missing else now,
            str(error),
        )
        return named

    def _remember(self, name: str, named: Named) -> None:
        self._names[name] = named
        named.version.names.add(name)

    def _forget(self, name: str) -> None:
        if named := self._names.pop(name, None):
            named.version.names.remove(name)

    def _forget_all(self, version: Version) -> None:
        for name in version.names:
            del self._names[name]


def not_found(name: str) -> RequestError:
    message = f"the model {quoted(name)} does not exist; GET /v1/models lists those that do"
    if name.startswith(("/", "s3://")):
        message += ". A path or an s3:// address must lie inside an --adapter-dir (LORAFLEET_ADAPTER_DIR)"
    return RequestError(404, message, "model", "model_not_found")


def refusal(name: str, reason: str) -> RequestError:
    return RequestError(400, f"adapter {quoted(name)} cannot be served: {reason}", "model", "invalid_adapter")


def _explain(name: str, error: ShardError) -> RequestError:
    if error.code == grpc.StatusCode.NOT_FOUND:
        return not_found(name)
    if error.code == grpc.StatusCode.INVALID_ARGUMENT:
        return refusal(name, str(error))
    late = error.code == grpc.StatusCode.DEADLINE_EXCEEDED
    reason = f"reading it took over {supervision.ADAPTER_CALL_SECONDS} s" if late else error
    return RequestError(503, f"adapter {quoted(name)} could not be prepared: {reason}", "model", "adapter_unavailable")
