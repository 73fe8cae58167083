"""The adapters as clients and operators see them: who may use which, loaded names, pins, traffic and errors."""

import contextlib
import os
import re
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.json_format import MessageToJson

from lorafleet_proto import BLEND_PREFIX
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.adapters.resolver import Adapters, Named, not_found
from lorafleet_router.config import Settings
from lorafleet_router.errors import RequestError, quoted
from lorafleet_router.executor.supervisor import Supervisor
from lorafleet_router.request import MAX_NAME_LENGTH, OPERATOR, Blend, Tenant

VERSIONED = re.compile(r"(.+)@([0-9a-f]{64})")
BLEND = "(blend)"  # what all blends count under
MAX_RECORDS = MAX_ALIASES = 16384


@dataclass
class Record:
    requests: int = 0  # for tokens, that have ended
    failures: int = 0  # among those
    error: str | None = None  # of the adapter itself
    digest: str | None = None  # of the current version, at its last use


class AdapterRegistry:
    def __init__(self, settings: Settings, supervisor: Supervisor, adapters: Adapters) -> None:
        self.adapters = adapters
        self._settings = settings
        self._supervisor = supervisor
        self._named_at_start = dict(settings.lora_modules)
        self._aliases: dict[str, str] = {}  # from a loaded name to its name in the sources
        self._pins: dict[str, str] = {}  # from a name to its current digest
        self._records: OrderedDict[str, Record] = OrderedDict()  # least recently used first
        self._fetching = Counter[str]()  # requests that wait for a look at the source, by name
        self._ready = frozenset[str]()  # kept between scrapes, while the pool's edition and the digests last
        self._revision: object = None

    @contextlib.asynccontextmanager
    async def use(self, model: str | Blend, tenant: Tenant) -> AsyncIterator[Named]:
        if isinstance(model, Blend):
            if any(map(VERSIONED.fullmatch, model.names)):
                raise RequestError(400, "a blend takes the current files of its adapters, and no name@digest", "model")
            located = [self._by_path(name) for name in model.names]
            names = tuple(self._source(name, tenant) for name, _ in located)
            recipe = pb.Blend(**model._replace(names=names)._asdict())
            async with self.adapters.use(
                BLEND_PREFIX + MessageToJson(recipe, indent=None), " + ".join(model.names)
            ) as named:
                for (name, place), number in zip(located, named.sources, strict=True):
                    _check_place(name, place, (number,), "model")
                yield named
            return
        name, digest, place = self._parse(model)
        async with contextlib.AsyncExitStack() as held:
            try:
                source = self._source(name, tenant)
                with self._counted(name):
                    named = await held.enter_async_context(self.adapters.use(source, name, digest))
            except RequestError as error:
                if error.status != 404:
                    self._record(name).error = error.message
                elif name in self._pins and error.code == "model_not_found" and tenant.may_use(name):
                    self.unpin(name)
                raise
            _check_place(name, place, named.sources, "model")
            record = self._record(name)
            record.error = named.problem or None
            if not digest and record.digest != named.version.adapter.digest:
                record.digest = named.version.adapter.digest
                self._revision = None
            if name in self._pins and not digest:
                self._set_pins(self._pins | {name: named.version.adapter.digest})
            yield named

    async def names(self, tenant: Tenant) -> list[str]:
        names = {*await self.adapters.names(), *self._aliases} - {self._settings.base_name}
        return sorted(filter(tenant.may_use, names))

    async def states(self) -> list[dict[str, Any]]:
        listed = await self.names(OPERATOR)  # first, as requests change the records meanwhile
        used = (name for name in self._records if self.adapters.known(self._aliases.get(name, name)))
        return self.describe(sorted({*listed, *used, *self._pins}))

    def describe(self, names: Iterable[str]) -> list[dict[str, Any]]:
        queued = self._supervisor.engine.scheduler.queues.waiting()
        return [self._state(name, queued) for name in names]

    def recent(self) -> list[str]:
        """The names that requests have used, latest first."""
        return [*(name for name in self._fetching if name not in self._records), *reversed(self._records)]

    def whereabouts(self) -> tuple[frozenset[str], frozenset[str]]:
        """The names that are ready on the device, and those that requests are waiting to have there."""
        scheduler = self._supervisor.engine.scheduler
        if (pages := scheduler.pages).revision is not self._revision:
            loaded = pages.resident.keys() - pages.loading
            self._revision = pages.revision
            self._ready = frozenset([name for name, record in self._records.items() if record.digest in loaded])
        due = {digest for digest in scheduler.queues.waiting() if not pages.is_ready(digest)}
        waiting = [name for name, record in self._records.items() if record.digest in due] if due else []
        return self._ready, frozenset([*waiting, *self._fetching]) - self._ready

    def note(self, model: str | Blend | None, tenant: Tenant | None, failed: bool) -> str | None:
        """Of a request that has ended. Returns the name that it counts under, unless it named nothing of its own."""
        if tenant is None:
            return None
        if isinstance(model, Blend):
            return BLEND
        if not model or model == self._settings.base_name:
            return self._settings.base_name
        name = self._parse(model[: MAX_NAME_LENGTH + 1])[0]
        if not (record := self._records.get(name)) or not tenant.may_use(name):
            return None
        record.requests, record.failures = record.requests + 1, record.failures + failed
        return name

    def _state(self, name: str, queued: Counter[str]) -> dict[str, Any]:
        record = self._records.get(name, Record())
        named = self.adapters.known(self._aliases.get(name, name))
        state: dict[str, Any] = {"name": name, "tier": "source", "digest": None, "rank": None, "bytes": None}
        state |= {"running": 0, "waiting": self._fetching[name]}
        if named:
            adapter = named.version.adapter
            pages = self._supervisor.engine.scheduler.pages
            state |= {
                "tier": "device" if pages.is_ready(adapter.digest) else "disk",
                "digest": adapter.digest,
                "rank": named.version.rank,
                "bytes": adapter.pages * self._supervisor.info.sizes.page,
                "running": pages.resident[adapter.digest].holders if adapter.digest in pages.resident else 0,
                "waiting": self._fetching[name] + queued[adapter.digest],
            }
        traffic = {"requests": record.requests, "errors": record.failures, "last_error": record.error}
        return state | {"pinned": name in self._pins} | traffic

    async def add_name(self, name: str, path: str, replace: bool) -> None:
        """`path` is a name in the sources, or a place inside an --adapter-dir. It is validated first."""
        source, place = self._locate(path)
        if _has_controls(source):
            raise not_found(path)
        if _has_controls(name) or name == self._settings.base_name or VERSIONED.fullmatch(name):
            raise RequestError(400, f"{quoted(name)} cannot be an adapter's name", "lora_name")
        if name in self._aliases and not replace:
            raise RequestError(400, f"{quoted(name)} is loaded already; set load_inplace to replace it", "lora_name")
        if len(self._aliases) >= MAX_ALIASES and name not in self._aliases:
            raise RequestError(400, f"{MAX_ALIASES:,} names are loaded, which is the limit; unload some", "lora_name")
        self.adapters.distrust(source)
        async with self.adapters.use(source, path) as named:
            if named.problem:
                raise RequestError(400, f"adapter {quoted(path)} cannot be served: {named.problem}", "lora_path")
            _check_place(source, place, named.sources, "lora_path")
            self._aliases[name] = source

    def unload(self, name: str) -> None:
        """Waits for nothing. Open requests finish, and what they hold is evicted in its turn."""
        self.unpin(name)
        source = self._aliases.pop(name, None)
        shared = (source or name) in self._aliases.values() or (source != name and source in self._records)
        if not (shared or self.adapters.unload(source or name) or source):
            raise RequestError(404, f"adapter {quoted(name)} is not loaded", "lora_name", "model_not_found")
        self._records.pop(name, None)
        self._revision = None

    async def pin(self, name: str) -> None:
        async with self.adapters.use(self._source(name, OPERATOR), name) as named:
            pins = self._pins | {name: named.version.adapter.digest}
            capacity = self._supervisor.budget.capacity
            known = (self.adapters.known(self._aliases.get(other, other)) for other in pins)
            pages = [adapter.pages for adapter in {other.version.adapter for other in known if other}]
            if len(pages) >= capacity.slots or sum(pages) + max(pages) > capacity.pages:
                message = "pins must leave room for one more adapter; unpin one, or raise --adapter-memory-fraction"
                raise RequestError(400, message, "name")
            self._set_pins(pins)

    def unpin(self, name: str) -> None:
        self._set_pins({other: digest for other, digest in self._pins.items() if other != name})

    def _set_pins(self, pins: dict[str, str]) -> None:
        self._pins, self._supervisor.engine.scheduler.pinned = pins, set(pins.values())

    def _source(self, name: str, tenant: Tenant) -> str:
        """Another tenant's adapter is refused exactly as one that does not exist, and without a look."""
        if not tenant.may_use(name) or _has_controls(name):
            raise not_found(name)
        return self._aliases.get(name, name)

    @contextlib.contextmanager
    def _counted(self, name: str) -> Iterator[None]:
        self._fetching[name] += 1
        try:
            yield
        finally:
            self._fetching[name] -= 1
            if not self._fetching[name]:
                del self._fetching[name]

    def _parse(self, model: str) -> tuple[str, str, int | None]:
        """The name, the digest if it has one, and the number of the source if it is a path."""
        name, digest = match.groups() if (match := VERSIONED.fullmatch(model)) else (model, "")
        name, place = self._by_path(name)
        return name, digest, place

    def _by_path(self, name: str) -> tuple[str, int | None]:
        """LoRAX's clients name an adapter by where it is. Any other place is a name like all others."""
        if name.startswith(("/", "s3://")) and name not in self._aliases and name not in self._named_at_start:
            with contextlib.suppress(RequestError):
                return self._locate(name)
        return name, None

    def _locate(self, path: str) -> tuple[str, int | None]:
        """The name in the sources and, for a path, the number of the source that it lies in."""
        place = _normal(path) if path.startswith(("/", ".", "~", "s3://")) else path
        for number, root in enumerate(self._settings.adapter_dir, 1):
            if place.startswith(prefix := f"{_normal(root)}/"):
                return place.removeprefix(prefix), number
        if place.startswith("/") or "://" in place:
            raise RequestError(400, f"{quoted(path)} is outside every --adapter-dir", "lora_path")
        return path, None

    def _record(self, name: str) -> Record:
        record = self._records[name] = self._records.pop(name, Record())
        if len(self._records) > MAX_RECORDS:
            self._records.popitem(last=False)
            self._revision = None
        return record


def _check_place(name: str, place: int | None, sources: tuple[int, ...], field: str) -> None:
    if place is not None and sources != (place,):
        raise RequestError(400, f"another source has an adapter named {quoted(name)}, and it wins", field)


def _normal(path: str) -> str:
    """Links stay as they are, since those inside a source are part of it."""
    return path.rstrip("/") if path.startswith("s3://") else os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def _has_controls(name: str) -> bool:
    """Such names are kept for blends and for earlier versions."""
    return min(name, default="") < " "
