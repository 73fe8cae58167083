"""The adapters' names for the status page. A slow source must not hold up a poll, so they are listed behind it."""

import asyncio
import time
from collections.abc import Iterable
from functools import lru_cache

from lorafleet_router.engine import Engine
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Tenant

MIN_PAUSE_SECONDS = 0.5  # between two listings
PAUSE_FACTOR = 5  # the pause is also this many times as long as the listing took, so that open pages cost little
MAX_PAUSE_SECONDS = 15
REMEMBERED_TENANTS = 256
WAIT_SECONDS = 0.2  # how long the poll that starts a listing waits for it


class Listing:
    """The latest list of one tenant's names, which all its open pages share. Nothing is listed while no page polls."""

    def __init__(self, engine: Engine, tenant: Tenant) -> None:
        self.has_run = False
        self.names: list[str] = []  # sorted
        self.complete_names: frozenset[str] | None = None  # None unless every source was listed
        self.trouble: str | None = "the sources are still being listed"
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

    async def _list(self) -> None:
        began = time.monotonic()
        try:
            self.names = await self._engine.list_adapters(self._tenant)
        except RequestError as error:
            self.trouble = error.message
        else:
            self.trouble = "; ".join(self._engine.listing_problems) or None
        self.complete_names = None if self.trouble else frozenset(self.names)
        self.has_run = True
        ended = time.monotonic()
        self._due = ended + min(max(PAUSE_FACTOR * (ended - began), MIN_PAUSE_SECONDS), MAX_PAUSE_SECONDS)


@lru_cache(REMEMBERED_TENANTS)
def listing_of(engine: Engine, tenant: Tenant) -> Listing:
    return Listing(engine, tenant)


def matching(names: Iterable[str], typed: str) -> Iterable[str]:
    """The names that contain what was typed, whatever its case and the spaces around it."""
    part = typed.strip().casefold()
    return (name for name in names if part in name.casefold()) if part else names
