"""The threads that tokenise, and the fair queues in front of them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from lorafleet_router.fair_semaphore import FairSemaphore, outlast_caller

TOKENIZER_THREADS = 4
SHORT_JOB_SIZE = 1 << 14  # characters or token ids, which take a few milliseconds
SHORT_JOBS_AT_ONCE = 16  # more than there are threads, so that a thread need not wait for the event loop between jobs
LONG_JOBS_AT_ONCE = TOKENIZER_THREADS - 1
LONGEST_JOB_SECONDS = 60  # generous for a text that fills a whole request
T = TypeVar("T")


class TokenizerThreads:
    """Tenants and models take turns. A job cannot be interrupted, so long ones always leave a thread to short ones."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenize")
        self._short_turns = FairSemaphore(SHORT_JOBS_AT_ONCE)
        self._long_turns = FairSemaphore(LONG_JOBS_AT_ONCE)
        self._long_jobs: set[asyncio.Future[Any]] = set()  # those that run

    async def run(self, work: Callable[[], T], *, size: int, tenant: str, model: str = "") -> T:
        """`size` is how many characters or token ids `work` reads."""
        turns = self._short_turns if size <= SHORT_JOB_SIZE else self._long_turns
        await turns.acquire(tenant, model)
        result = asyncio.get_running_loop().run_in_executor(self._threads, work)
        if turns is self._long_turns:
            self._long_jobs.add(result)
            result.add_done_callback(self._long_jobs.discard)
        result.add_done_callback(lambda _: turns.release())  # the turn ends with the work, not when a client leaves
        return await outlast_caller(result)

    async def probe(self, work: Callable[[], object]) -> None:
        """Runs `work` without a turn, and so behind a few short jobs at most."""
        await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def probe_long_jobs(self) -> None:
        """Returns once another long job could start."""
        if len(self._long_jobs) >= LONG_JOBS_AT_ONCE:
            await asyncio.wait(self._long_jobs, return_when=asyncio.FIRST_COMPLETED)
