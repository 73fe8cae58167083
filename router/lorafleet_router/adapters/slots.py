"""Slots for calls to the loader, which a tenant cannot use up even if its source hangs."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator

from lorafleet_router.fair_semaphore import FairSemaphore


class SharedSlots:
    """A `FairSemaphore` in which a tenant gets a further slot only while it holds fewer than are free.

    Taking turns is not enough here, since a call to a source that hangs does not give its slot back. With this rule,
    one tenant holds at most half of the slots, a second at most half of the rest, and so on.
    """

    def __init__(self, slots: int) -> None:
        self._semaphore = FairSemaphore(slots)
        self._free = slots
        self._held = Counter[str]()  # by tenant
        self._released = asyncio.Event()
        # Only the first waiter of each tenant watches the slots. The others queue at this lock.
        self._first_in_line = defaultdict[str, asyncio.Lock](asyncio.Lock)

    @contextlib.asynccontextmanager
    async def slot(self, tenant: str) -> AsyncIterator[None]:
        async with self._first_in_line[tenant]:
            while self._held[tenant] and self._held[tenant] >= self._free:
                self._released.clear()
                await self._released.wait()
            await self._semaphore.acquire(tenant)
            self._held[tenant] += 1
            self._free -= 1
        try:
            yield
        finally:
            self._held[tenant] -= 1
            self._free += 1
            self._semaphore.release()
            self._released.set()
