"""From an adapter's name to its current version, and the ledger of the disk cache of packed versions."""

import asyncio
import contextlib
import logging
import re
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import grpc

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import RequestError, quoted
from lorafleet_router.scheduler.sequence import Adapter
from lorafleet_router.shards import ShardError
from lorafleet_router.supervisor import Supervisor
from lorafleet_router.text.conventions import Conventions

log = logging.getLogger(__name__)

RECHECK_SECONDS = 1  # how long a look at an adapter's files is trusted
MISSING_SECONDS = 3  # a folder that was there this recently may be in the middle of being replaced
PINNED = re.compile(r"(.+)@([0-9a-f]{64})")
PREPARE_SECONDS = 120
PREPARES_AT_ONCE = 8
MAX_VERSIONS = 16384


@dataclass(eq=False)
class Version:
    adapter: Adapter
    file_bytes: int
    users: int = 0
    names: set[str] = field(default_factory=set)


@dataclass
class Named:
    version: Version
    conventions: Conventions | str  # or why its tokenizer files are refused
    stamp: str
    checked: float = 0
    found: float = 0  # when its folder was last seen
    problem: str = ""  # with the files that should have replaced it


@dataclass
class Lookup:
    """One look at a name, shared by all who wait for it. Its result is held until the last has seen it."""

    task: "asyncio.Task[Named | None]"
    interested: int = 1  # the waiters, and the task itself


class Adapters:
    def __init__(
        self,
        supervisor: Supervisor,
        conventions: Callable[[pb.PrepareReply], Conventions],
        cache_bytes: int,
    ) -> None:
        self.cached_bytes = self.used_bytes = 0
        self._supervisor, self._conventions, self._cache_bytes = supervisor, conventions, cache_bytes
        self._names: dict[str, Named] = {}
        self._versions: dict[str, Version] = {}
        self._idle: OrderedDict[str, Version] = OrderedDict()  # least recently used first
        self._lookups: dict[str, Lookup] = {}
        self._removals: dict[str, asyncio.Task[None]] = {}
        self._removed_during: dict[str, set[str]] = {}  # for each name being prepared
        self._turns, self._door, self._someone_left = (
            asyncio.Semaphore(PREPARES_AT_ONCE),
            asyncio.Lock(),
            asyncio.Event(),
        )
        self._listings: dict[int, asyncio.Task[pb.ListReply]] = {}

    @contextlib.asynccontextmanager
    async def use(self, model: str) -> AsyncIterator[tuple[Adapter, Conventions]]:
        """The version stays on disk until the block ends, so a request keeps it even through a restart."""
        match = PINNED.fullmatch(model)
        name, digest = match.groups() if match else (model, None)
        named = await self._current(name)
        if digest and digest != named.version.adapter.digest:
            current, pinned = named.version, self._names.get(model)
            if pinned:
                self._hold(pinned.version)
            self._release(current)
            if not pinned:
                message = f"this server lacks that version of {quoted(name)}; it has {current.adapter.digest}"
                raise RequestError(404, message, "model", "version_not_found")
            named = pinned
        try:
            if isinstance(named.conventions, str):
                raise refusal(name, named.conventions)
            yield named.version.adapter, named.conventions
        finally:
            self._release(named.version)

    async def names(self, limit: int = 0) -> list[str]:
        if limit not in self._listings or self._listings[limit].done():
            call = self._supervisor.call("ListAdapters", pb.ListRequest(limit=limit), PREPARE_SECONDS)
            self._listings[limit] = asyncio.create_task(call)
        try:
            return list((await asyncio.shield(self._listings[limit])).names)
        except ShardError as error:
            raise RequestError(503, f"the adapters cannot be listed: {error}") from None

    async def _current(self, name: str) -> Named:
        """Returns the version held."""
        if name in self._names and self._door.locked():  # a cold one waits for room; popular ones must not keep it full
            async with self._door:
                pass
        named = self._names.get(name)
        if named and time.monotonic() - named.checked < RECHECK_SECONDS:
            self._hold(named.version)
            return named
        return await self._join_lookup(name)

    async def _join_lookup(self, name: str) -> Named:
        def leave(lookup: Lookup) -> None:
            lookup.interested -= 1
            self._someone_left.set()
            task = lookup.task
            if not lookup.interested and not task.cancelled() and not task.exception() and (named := task.result()):
                self._release(named.version)

        while True:
            if not (lookup := self._lookups.get(name)):
                started = lookup = self._lookups[name] = Lookup(asyncio.create_task(self._look_up(name)))
                lookup.task.add_done_callback(lambda _, started=started: leave(started))  # type: ignore[misc]
            lookup.interested += 1
            try:
                if named := await asyncio.shield(lookup.task):
                    self._hold(named.version)
                    return named
            finally:
                leave(lookup)

    async def _look_up(self, name: str) -> Named | None:
        """Returns the version held, or None if everyone left before its turn came."""
        try:
            if name in self._names:
                return await self._prepare(name)
            if self.used_bytes >= self._cache_bytes:  # a misspelt name must not hold the door
                await self._supervisor.call(
                    "PrepareAdapter", pb.PrepareRequest(name=name, find_only=True), PREPARE_SECONDS
                )
                log.warning("Adapter %s waits for room in the disk cache; raise --adapter-cache-size", quoted(name))
            lookup = self._lookups[name]
            async with self._turns:
                async with self._door:
                    while self.used_bytes >= self._cache_bytes and lookup.interested > 1:
                        self._someone_left.clear()
                        await self._someone_left.wait()
                return await self._prepare(name) if lookup.interested > 1 else None
        except ShardError as error:
            if named := self._fall_back(name, error):
                return named
            self._forget(name)
            if error.code == grpc.StatusCode.NOT_FOUND:
                message = f"the model {quoted(name)} does not exist; GET /v1/models lists those that do"
                raise RequestError(404, message, "model", "model_not_found") from None
            log.warning("Adapter %s cannot be served: %r", quoted(name), str(error))
            if error.code == grpc.StatusCode.INVALID_ARGUMENT:
                raise refusal(name, str(error)) from None
            late = error.code == grpc.StatusCode.DEADLINE_EXCEEDED
            reason = f"reading it took over {PREPARE_SECONDS} s" if late else error
            raise RequestError(503, f"adapter {quoted(name)} could not be prepared: {reason}", "model") from None
        finally:
            del self._lookups[name]
            self._removed_during.pop(name, None)

    async def _prepare(self, name: str) -> Named:
        while True:
            known, began = self._names.get(name), time.monotonic()
            request = pb.PrepareRequest(name=name, max_pages=self._supervisor.budget.capacity.pages)
            if known:
                request.stamp, request.digest = known.stamp, known.version.adapter.digest
            removed = self._removed_during[name] = set(self._removals)
            reply: pb.PrepareReply = await self._supervisor.call("PrepareAdapter", request, PREPARE_SECONDS)
            if (reply.digest or request.digest) not in removed:
                break
            if self._removals:  # the file may have been written and then removed, so let that settle and ask again
                await asyncio.wait(self._removals.values())
        named = known if known and reply.unchanged else self._record(name, reply)
        named.checked = named.found = began
        self._hold(named.version)
        self._trim()
        return named

    def _record(self, name: str, reply: pb.PrepareReply) -> Named:
        if not (version := self._versions.get(reply.digest)):
            version = self._versions[reply.digest] = Version(Adapter(reply.digest, reply.pages), reply.file_bytes)
            self._idle[reply.digest] = version
            self.cached_bytes += version.file_bytes
        old = self._names.get(name)
        try:
            named = Named(version, self._conventions(reply), reply.stamp)
            log.info("Adapter %s has digest %s and takes %d pages", quoted(name), reply.digest, reply.pages)
        except ValueError as error:
            if old and not isinstance(old.conventions, str):
                raise ShardError(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None
            named = Named(version, str(error), reply.stamp)
        self._forget(name)
        if old and old.version is not version:  # it can still be asked for by digest, until the cache drops it
            self._remember(f"{name}@{old.version.adapter.digest}", old)
        self._remember(name, named)
        return named

    def _fall_back(self, name: str, error: ShardError) -> Named | None:
        """While an adapter's files are broken or half written, its last good version goes on serving."""
        named, now, missing = self._names.get(name), time.monotonic(), error.code == grpc.StatusCode.NOT_FOUND
        if not named or isinstance(named.conventions, str) or (missing and now - named.found > MISSING_SECONDS):
            return None
        if named.problem != str(error):
            log.warning("Adapter %s stays at its last good version: %r", quoted(name), str(error))
        named.checked, named.found, named.problem = now, named.found if missing else now, str(error)
        self._hold(named.version)
        self._trim()
        return named

    def _remember(self, name: str, named: Named) -> None:
        self._names[name] = named
        named.version.names.add(name)

    def _forget(self, name: str) -> None:
        if named := self._names.pop(name, None):
            named.version.names.remove(name)

    def _hold(self, version: Version) -> None:
        if not version.users:
            self._idle.pop(version.adapter.digest, None)
            self.used_bytes += version.file_bytes
        version.users += 1

    def _release(self, version: Version) -> None:
        version.users -= 1
        if not version.users:
            self._idle[version.adapter.digest] = version
            self.used_bytes -= version.file_bytes
            self._someone_left.set()
            self._trim()

    def _trim(self) -> None:
        loading = self._supervisor.engine.scheduler.pages.loading
        while self.cached_bytes > self._cache_bytes or len(self._versions) > MAX_VERSIONS:
            if (digest := next((digest for digest in self._idle if digest not in loading), None)) is None:
                return
            del self._idle[digest]
            version = self._versions.pop(digest)
            self.cached_bytes -= version.file_bytes
            for name in version.names:
                del self._names[name]
            for removed in self._removed_during.values():
                removed.add(digest)
            self._removals[digest] = asyncio.create_task(self._remove(digest))

    async def _remove(self, digest: str) -> None:
        try:
            await self._supervisor.call("ReleaseAdapter", pb.ReleaseRequest(digest=digest), PREPARE_SECONDS)
        except (ShardError, RequestError) as error:
            log.warning("The packed adapter %s could not be removed: %s", digest[:16], error)
        finally:
            del self._removals[digest]


def refusal(name: str, reason: str) -> RequestError:
    return RequestError(400, f"adapter {quoted(name)} cannot be served: {reason}", "model", "invalid_adapter")
