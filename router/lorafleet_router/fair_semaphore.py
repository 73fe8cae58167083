"""A semaphore that tenants take turns at. Every queue in front of the scheduler is one of these."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import TypeVar

# The waiters for one model, oldest first. This is a mapping so that any of them can leave at once.
_Waiters = OrderedDict["asyncio.Future[None]", None]
T = TypeVar("T")


class FairSemaphore:
    """Hands out slots round-robin in two levels: to each waiting tenant in turn, and within it to each model in turn.

    However many requests one tenant has queued, another waits for at most one slot of that tenant's.
    """

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._waiting: OrderedDict[str, OrderedDict[str, _Waiters]] = OrderedDict()  # by tenant, then by model

    @contextlib.asynccontextmanager
    async def slot(self, tenant: str, model: str = "") -> AsyncIterator[None]:
        await self.acquire(tenant, model)
        try:
            yield
        finally:
            self.release()

    async def acquire(self, tenant: str, model: str = "") -> None:
        if self._free:
            self._free -= 1
            return
        granted = asyncio.get_running_loop().create_future()
        models = self._waiting.setdefault(tenant, OrderedDict())
        models.setdefault(model, _Waiters())[granted] = None
        try:
            # With the shield, a cancellation leaves the future as it is, so it tells whether a slot was given.
            await asyncio.shield(granted)
        except asyncio.CancelledError:
            if granted.done():
                self.release()
            else:
                self._remove(tenant, model, granted)
            raise

    def release(self) -> None:
        """Passes the slot to whoever is next, whose tenant and model then go to the back."""
        if not self._waiting:
            self._free += 1
            return
        tenant, models = next(iter(self._waiting.items()))
        model, waiters = next(iter(models.items()))
        self._waiting.move_to_end(tenant)
        models.move_to_end(model)
        granted = next(iter(waiters))
        self._remove(tenant, model, granted)
        granted.set_result(None)

    def _remove(self, tenant: str, model: str, waiter: "asyncio.Future[None]") -> None:
        models = self._waiting[tenant]
        del models[model][waiter]
        if not models[model]:
            del models[model]
        if not models:
            del self._waiting[tenant]


def outlast_caller(work: "asyncio.Future[T]") -> "asyncio.Future[T]":
    """For work that holds a slot: it goes on if the caller is cancelled, and its error is then not logged as lost."""
    work.add_done_callback(lambda _: work.cancelled() or work.exception())
    return asyncio.shield(work)
