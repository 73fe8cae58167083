"""The adapters' names for the status page. A slow source must not hold up a poll, so they are listed behind it."""

import asyncio
import time
from functools import lru_cache

from cachetools import LRUCache

from lorafleet_router.engine import Engine
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Tenant

MIN_PAUSE_SECONDS = 0.5  # between two listings
PAUSE_FACTOR = 5  # the pause is also this many times as long as the listing took, so that open pages cost little
MAX_PAUSE_SECONDS = 15
REMEMBERED_TENANTS = 256
REMEMBERED_FILTERS = 8
WAIT_SECONDS = 0.2  # how long the poll that starts a listing waits for it


class Listing:
    """The latest list of one tenant's names, which all its open pages share. Nothing is listed while no page polls."""

    def __init__(self, engine: Engine, tenant: Tenant) -> None:
        self.has_run = False
        self.trouble: str | None = "the sources are still being listed"  # None if every source was listed
        self.names = frozenset[str]()
        self._sorted_names: list[str] = []
        self._matches = LRUCache[str, list[str]](REMEMBERED_FILTERS)
        self._engine = engine
        self._tenant = tenant
        self._task: asyncio.Task[None] | None = None
        self._due = 0.0

    async def refresh(self) -> None:
        """Starts a listing if one is due. A later poll gets the names if it is slow."""
        if time.monotonic() < self._due or (self._task and not self._task.done()):
            return
        self._task = asyncio.create_task(self._list())
        await asyncio.wait([self._task], timeout=WAIT_SECONDS)

    def matching(self, typed: str) -> list[str]:
        """Sorted. Each poll asks again, and a search of 100,000 names would hold up the event loop each time."""
        if typed not in self._matches:
            self._matches[typed] = matching(self._sorted_names, typed)
        return self._matches[typed]

    def _take(self, sorted_names: list[str]) -> None:
        if sorted_names is not self._sorted_names:  # the engine gives the same list until a name changes
            self._sorted_names = sorted_names
            self.names = frozenset(sorted_names)
            self._matches.clear()

    async def _list(self) -> None:
        began = time.monotonic()
        try:
            self._take(await self._engine.list_adapters(self._tenant))
        except RequestError as error:
            self.trouble = error.message
        else:
            self.trouble = "; ".join(self._engine.listing_problems) or None
        self.has_run = True
        ended = time.monotonic()
        self._due = ended + min(max(PAUSE_FACTOR * (ended - began), MIN_PAUSE_SECONDS), MAX_PAUSE_SECONDS)


@lru_cache(REMEMBERED_TENANTS)
def listing_of(engine: Engine, tenant: Tenant) -> Listing:
    return Listing(engine, tenant)


def matching(names: list[str], typed: str) -> list[str]:
    """The names that contain what was typed, whatever its case and the spaces around it."""
    part = typed.strip().casefold()
    return [name for name in names if part in name.casefold()] if part else names
