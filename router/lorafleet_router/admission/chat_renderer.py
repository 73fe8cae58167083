"""Applies chat templates in worker processes, such that a costly template or conversation delays only its own kind.

There are two lanes, and tenants and models take turns at each. No template may fill a lane.

- The quick lane stops a chat after a fraction of a second, which is a hundred times what an ordinary one takes.
- The slow lane has the full limit. It takes large chats, and those that the quick lane stopped. For a while, that
  tenant's further chats with that template go there at once, unless they are much smaller.

When a chat passes the full limit, either the template or the conversation is to blame. The template is then tried on a
greeting. Only if it passes the limit with that too is it refused for a while, so no caller can get a good one refused.
"""

import asyncio
import contextlib
import pickle
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from lorafleet_router.errors import RequestError
from lorafleet_router.fair_semaphore import FairSemaphore, outlast_caller
from lorafleet_router.text.chat_config import ChatConfig
from lorafleet_router.text.template_pool import OverLimit, TemplatePool, WorkerLost
from lorafleet_router.text.template_worker import MEMORY_BYTES, Reply

QUICK_CPU_SECONDS = 0.25  # both limits include compiling the template
CPU_SECONDS = 2.0
QUICK_WORKERS = 4
SLOW_WORKERS = 2
LARGE_JOB_BYTES = 1 << 20
MAX_TEMPLATE_LENGTH = 1 << 20  # characters
# A prompt may have this many characters for each byte of its template and conversation, and some to spare.
MAX_GROWTH = 4
SPARE_CHARACTERS = 1 << 20
REMEMBER_SECONDS = 60
REMEMBERED_TEMPLATES = 4096
GREETING = [{"role": "user", "content": "Hello"}]


class _Job(NamedTuple):
    """One chat to render."""

    source: str  # the template
    data: bytes  # the pickled arguments of `render_chat`
    tenant: str
    model: str
    special_tokens: dict[str, str]


class _Lane:
    """A number of turns at the workers, of which one template may hold half."""

    def __init__(self, workers: int, cpu_seconds: float) -> None:
        self.cpu_seconds = cpu_seconds
        self._turns = FairSemaphore(workers)
        self._share = workers // 2
        self._shares = WeakValueDictionary[str, FairSemaphore]()  # by template, while a job holds or awaits one

    async def enter(self, job: _Job, held: contextlib.AsyncExitStack) -> None:
        share = self._shares.get(job.source)
        if share is None:
            share = self._shares[job.source] = FairSemaphore(self._share)
        for semaphore in (share, self._turns):
            await semaphore.acquire(job.tenant, job.model)
            held.callback(semaphore.release)


class _Recent:
    """Numbers by key, each of which is forgotten after REMEMBER_SECONDS."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[int, float]] = OrderedDict()  # with when each expires

    def get(self, key: Hashable) -> int | None:
        value, expires = self._entries.get(key, (None, 0))
        return value if time.monotonic() < expires else None

    def set(self, key: Hashable, value: int) -> None:
        self._entries[key] = (value, time.monotonic() + REMEMBER_SECONDS)
        self._entries.move_to_end(key)
        if len(self._entries) > REMEMBERED_TEMPLATES:
            self._entries.popitem(last=False)


class ChatRenderer:
    """Turns conversations into the texts of prompts."""

    def __init__(self) -> None:
        self._pool = TemplatePool()
        self._quick = _Lane(QUICK_WORKERS, QUICK_CPU_SECONDS)
        self._slow = _Lane(SLOW_WORKERS, CPU_SECONDS)
        # These hold a template's hash, so that they do not keep its text alive.
        self._slow_sizes = _Recent()  # by tenant and template: the bytes of a job that the quick lane stopped
        self._refused = _Recent()  # by template
        self._running: set[asyncio.Task[Reply | None]] = set()

    async def render(self, arguments: tuple[Any, ...], chat_config: ChatConfig, tenant: str, model: str) -> str:
        """`arguments` are those of `render_chat`, with the template first. A failure is a `RequestError`."""
        source = arguments[0]
        if len(source) > MAX_TEMPLATE_LENGTH:
            message = f"the chat template has {len(source):,} characters, over the limit of {MAX_TEMPLATE_LENGTH:,}"
            raise RequestError(400, message, "model")
        job = _Job(source, pickle.dumps(arguments), tenant, model, dict(chat_config.special_tokens))
        try:
            reply = await self._run_in(self._quick, job) or await self._run_in(self._slow, job)
        except WorkerLost as error:
            raise RequestError(503, f"the chat template could not be run: {error}") from None
        if reply is None:
            self._check_not_refused(job)
            raise RequestError(400, f"{_over_limit()} for this conversation; shorten it", "messages")
        if reply.error:
            raise RequestError(400, reply.error, reply.field)
        return reply.text

    async def probe(self) -> None:
        """Raises `WorkerLost` if no worker can render a chat. It takes no turn, so load does not hold it up."""
        if self._pool.is_used:
            await self._run(pickle.dumps(("{{ messages[0].content }}", GREETING, {})), CPU_SECONDS)

    async def aclose(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await self._pool.aclose()

    async def _run_in(self, lane: _Lane, job: _Job) -> Reply | None:
        """None if the job is too much for this lane."""
        if not self._may_enter(lane, job):
            return None
        async with contextlib.AsyncExitStack() as turn:
            await lane.enter(job, turn)
            if not self._may_enter(lane, job):  # another job may have shown more while this one waited
                return None
            # The task keeps the turn, and notes the outcome, even if the client leaves.
            task = asyncio.create_task(self._take_turn(lane, job, turn.pop_all()))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return await outlast_caller(task)

    def _may_enter(self, lane: _Lane, job: _Job) -> bool:
        self._check_not_refused(job)
        slow_size = self._slow_sizes.get((job.tenant, hash(job.source)))
        is_slow = len(job.data) > LARGE_JOB_BYTES or (slow_size is not None and len(job.data) > slow_size // 2)
        return lane is self._slow or not is_slow

    async def _take_turn(self, lane: _Lane, job: _Job, turn: contextlib.AsyncExitStack) -> Reply | None:
        async with turn:
            if reply := await self._run(job.data, lane.cpu_seconds):
                return reply
            if lane is self._quick:
                self._slow_sizes.set((job.tenant, hash(job.source)), len(job.data))
            elif not await self._run(pickle.dumps((job.source, GREETING, job.special_tokens)), lane.cpu_seconds):
                self._refused.set(hash(job.source), True)
            return None

    async def _run(self, data: bytes, cpu_seconds: float) -> Reply | None:
        max_characters = MAX_GROWTH * len(data) + SPARE_CHARACTERS
        try:
            return await self._pool.run(data, cpu_seconds=cpu_seconds, max_characters=max_characters)
        except OverLimit:
            return None

    def _check_not_refused(self, job: _Job) -> None:
        if self._refused.get(hash(job.source)):
            message = f"{_over_limit()} even for one short message; repair it, or use /v1/completions"
            raise RequestError(400, message, "model")


def _over_limit() -> str:
    return f"the chat template takes over {CPU_SECONDS:g} s or {MEMORY_BYTES >> 20} MiB"
