"""One check of an adapter's source, which all who ask for that adapter meanwhile share."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

from lorafleet_router.adapters.registry import ResolvedAdapter
from lorafleet_router.adapters.slots import SharedSlots


class Lookup:
    """A task that finds a source name's current version, with its waiters and their tenants."""

    def __init__(
        self,
        *,
        source_name: str,
        tenant: str,
        is_recheck: bool,
        reread: bool,
        work: Callable[["Lookup"], Coroutine[Any, Any, ResolvedAdapter | None]],
    ) -> None:
        self.source_name = source_name
        self.tenant = tenant  # in whose turn it runs
        self.is_recheck = is_recheck  # the name has a version already
        self.reread = reread  # it reads the files as they are, even if they seem the same or have only just changed
        self.began = time.monotonic()
        self.waiters = 0
        self.has_ended = False  # set by the task's callback, which runs a moment after the task is done
        self.found_new_files: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(work(self))
        self._tenants = {tenant}
        self._queue_tenant: Callable[[str], None] | None = None  # set while it waits in `turn`
        self._is_in_loader = False

    @property
    def is_wanted(self) -> bool:
        """A recheck runs behind requests, so it needs no waiter."""
        return self.is_recheck or self.waiters > 0

    def join(self, tenant: str) -> None:
        self.waiters += 1
        if tenant not in self._tenants:
            self._tenants.add(tenant)
            if self._queue_tenant:
                self._queue_tenant(tenant)

    def leave(self) -> None:
        """Cancels the task if nobody wants its result, and all that it does now is wait."""
        self.waiters -= 1
        if not self.is_wanted and not self._is_in_loader:
            self.task.cancel()

    @contextlib.contextmanager
    def in_loader(self) -> Iterator[None]:
        """The block is not cancelled, since the loader's thread would go on, and its file has to be recorded."""
        self._is_in_loader = True
        try:
            yield
        finally:
            self._is_in_loader = False

    @contextlib.asynccontextmanager
    async def turn(self, slots: SharedSlots) -> AsyncIterator[None]:
        """Holds the first slot that any of its tenants gets, so that none waits in the long queue of another."""
        granted = asyncio.Event()
        places: list[asyncio.Task[None]] = []

        async def hold_place(tenant: str) -> None:
            async with slots.slot(tenant):
                if not granted.is_set():
                    granted.set()
                    self.tenant = tenant
                    await asyncio.Future()  # until the block ends, which cancels this

        def queue_tenant(tenant: str) -> None:
            places.append(asyncio.create_task(hold_place(tenant)))

        for tenant in self._tenants:
            queue_tenant(tenant)
        self._queue_tenant = queue_tenant
        try:
            await granted.wait()
            self._queue_tenant = None
            yield
        finally:
            self._queue_tenant = None
            for place in places:
                place.cancel()
