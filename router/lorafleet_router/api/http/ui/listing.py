"""The adapters' names for the status page. A slow source must not hold up a poll, so they are listed behind it."""

import asyncio
import time
from collections.abc import Iterable
from functools import lru_cache

from lorafleet_router.engine import Engine
from lorafleet_router.errors import RequestError
from lorafleet_router.request import OPERATOR, Tenant

MIN_PAUSE_SECONDS = 1.5  # between two listings
PAUSE_FACTOR = 5  # the pause is also this many times as long as the listing took, so that open pages cost little
MAX_PAUSE_SECONDS = 15
WAIT_SECONDS = 0.2  # how long the poll that starts a listing waits for it


class Listing:
    """The latest list of names, which all open pages share. Nothing is listed while no page polls."""

    def __init__(self, engine: Engine) -> None:
        self.has_run = False
        self.names: list[str] = []  # sorted
        self.complete_names: frozenset[str] | None = None  # None unless every source was listed
        self.trouble: str | None = "the sources are still being listed"
        self._engine = engine
        self._names_by_tenant: dict[Tenant, list[str]] = {}
        self._task: asyncio.Task[None] | None = None
        self._due = 0.0

    async def refresh(self) -> None:
        """Starts a listing if one is due. A later poll gets the names if it is slow."""
        if time.monotonic() < self._due or (self._task and not self._task.done()):
            return
        self._task = asyncio.create_task(self._list())
        await asyncio.wait([self._task], timeout=WAIT_SECONDS)

    def names_for(self, tenant: Tenant) -> list[str]:
        if tenant is OPERATOR:
            return self.names
        if tenant not in self._names_by_tenant:
            self._names_by_tenant[tenant] = list(filter(tenant.may_use, self.names))
        return self._names_by_tenant[tenant]

    async def _list(self) -> None:
        began = time.monotonic()
        try:
            names = await self._engine.list_adapters(OPERATOR)
        except RequestError as error:
            self.trouble = error.message
        else:
            self.trouble = "; ".join(self._engine.listing_problems) or None
            if names != self.names:
                self.names = names
                self._names_by_tenant.clear()
        self.complete_names = None if self.trouble else frozenset(self.names)
        self.has_run = True
        ended = time.monotonic()
        self._due = ended + min(max(PAUSE_FACTOR * (ended - began), MIN_PAUSE_SECONDS), MAX_PAUSE_SECONDS)


@lru_cache(1)
def listing_of(engine: Engine) -> Listing:
    return Listing(engine)


def matching(names: Iterable[str], typed: str) -> Iterable[str]:
    """The names that contain what was typed, whatever its case and the spaces around it."""
    part = typed.strip().casefold()
    return (name for name in names if part in name.casefold()) if part else names
