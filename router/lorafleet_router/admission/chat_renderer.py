"""Applies chat templates in worker processes, such that a costly template or conversation delays only its own kind.

There are two lanes, and tenants and models take turns at each. No template may fill a lane.

- The quick lane stops a chat after a fraction of a second, which is far more than an ordinary one takes.
- The slow lane has the full limit. It takes large chats, and those that the quick lane stopped. For a while, that
  tenant's further chats with that template go there at once, unless they are much smaller.

When a chat passes the full limit, either the template or the conversation is to blame. The template is then tried on a
greeting. Only if it passes the limit with that too is it refused for a while, so no caller can get a good one refused.
"""

import asyncio
import contextlib
import pickle
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from cachetools import TTLCache

from lorafleet_router.errors import INVALID_CHAT_TEMPLATE, RequestError
from lorafleet_router.fair_semaphore import FairSemaphore, outlast_caller
from lorafleet_router.text.chat_config import ChatConfig
from lorafleet_router.text.template_pool import OverLimit, TemplatePool, WorkerLost
from lorafleet_router.text.template_worker import MEMORY_BYTES, Reply

QUICK_CPU_SECONDS = 0.5  # every limit includes compiling the template, which takes up to 0.2 s for real ones
CPU_SECONDS = 2.0  # in the slow lane
# Some real templates, such as Gemma 4's, read the whole conversation again for each message.
CPU_SECONDS_PER_100_MESSAGES = 1
MAX_CPU_SECONDS = 10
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
    size: int  # about the bytes of the conversation
    full_cpu_seconds: float
    tenant: str
    model: str
    special_tokens: dict[str, str]


class _Lane:
    """Workers of its own, so that the other lane never kills them. One template may hold half of them."""

    def __init__(self, workers: int) -> None:
        self.pool = TemplatePool()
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

    async def run(self, data: bytes, cpu_seconds: float) -> Reply | None:
        """None if the job passes a limit."""
        max_characters = MAX_GROWTH * len(data) + SPARE_CHARACTERS
        try:
            return await self.pool.run(data, cpu_seconds=cpu_seconds, max_characters=max_characters)
        except OverLimit:
            return None


class ChatRenderer:
    """Turns conversations into the texts of prompts."""

    def __init__(self) -> None:
        self._quick = _Lane(QUICK_WORKERS)
        self._slow = _Lane(SLOW_WORKERS)
        # These hold a template's hash, so that they do not keep its text alive.
        self._refused = TTLCache[int, bool](REMEMBERED_TEMPLATES, REMEMBER_SECONDS)
        # By tenant and template: the size of a job that the quick lane stopped.
        self._slow_sizes = TTLCache[tuple[str, int], int](REMEMBERED_TEMPLATES, REMEMBER_SECONDS)
        self._running: set[asyncio.Task[Reply | None]] = set()

    async def render(self, arguments: tuple[Any, ...], chat_config: ChatConfig, tenant: str, model: str) -> str:
        """`arguments` are those of `render_chat`, which begin with the template and the messages."""
        source, messages, *_ = arguments
        if len(source) > MAX_TEMPLATE_LENGTH:
            message = f"the chat template has {len(source):,} characters, over the limit of {MAX_TEMPLATE_LENGTH:,}"
            raise RequestError(400, message, "model", INVALID_CHAT_TEMPLATE)
        data = pickle.dumps(arguments)
        job = _Job(
            source=source,
            data=data,
            size=len(data) - len(source),
            full_cpu_seconds=min(MAX_CPU_SECONDS, CPU_SECONDS + len(messages) // 100 * CPU_SECONDS_PER_100_MESSAGES),
            tenant=tenant,
            model=model,
            special_tokens=dict(chat_config.special_tokens),
        )
        try:
            reply = await self._run_in(self._quick, job) or await self._run_in(self._slow, job)
        except WorkerLost as error:
            raise RequestError(503, f"the chat template could not be run: {error}") from None
        if reply is None:
            self._check_not_refused(job)
            raise RequestError(
                400, f"{_over_limit(job.full_cpu_seconds)} for this conversation; shorten it", "messages"
            )
        if reply.error:
            code = INVALID_CHAT_TEMPLATE if reply.field == "model" else None
            raise RequestError(400, reply.error, reply.field, code)
        return reply.text

    async def probe(self) -> None:
        """Raises `WorkerLost` if no worker can render a chat. It takes no turn, so load does not hold it up."""
        if self._quick.pool.is_used or self._slow.pool.is_used:
            await self._quick.run(pickle.dumps(("{{ messages[0].content }}", GREETING, {})), CPU_SECONDS)

    async def aclose(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await asyncio.gather(self._quick.pool.aclose(), self._slow.pool.aclose())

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
        is_slow = job.size > LARGE_JOB_BYTES or (slow_size is not None and job.size > slow_size // 2)
        return lane is self._slow or not is_slow

    async def _take_turn(self, lane: _Lane, job: _Job, turn: contextlib.AsyncExitStack) -> Reply | None:
        async with turn:
            cpu_seconds = QUICK_CPU_SECONDS if lane is self._quick else job.full_cpu_seconds
            reply = await lane.run(job.data, cpu_seconds)
            if lane is self._quick and (reply is None or reply.retiring):  # either way, it cost a worker
                self._slow_sizes[job.tenant, hash(job.source)] = job.size
            if lane is self._slow and reply is None:
                greeting = pickle.dumps((job.source, GREETING, job.special_tokens))
                if await lane.run(greeting, CPU_SECONDS) is None:
                    self._refused[hash(job.source)] = True
            return reply

    def _check_not_refused(self, job: _Job) -> None:
        if hash(job.source) in self._refused:
            message = f"{_over_limit(CPU_SECONDS)} even for one short message; repair it, or use /v1/completions"
            raise RequestError(400, message, "model", INVALID_CHAT_TEMPLATE)


def _over_limit(cpu_seconds: float) -> str:
    return f"the chat template takes over {cpu_seconds:g} s or {MEMORY_BYTES >> 20} MiB"
