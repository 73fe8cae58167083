"""The threads that tokenise, and the fair queues in front of them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lorafleet_router.fair_semaphore import FairSemaphore, outlast_caller

TOKENIZER_THREADS = 4
SHORT_JOB_SIZE = 1 << 14  # characters or token ids, which take a few milliseconds
SHORT_JOBS_AT_ONCE = 16  # more than there are threads, so that a thread need not wait for the event loop between jobs
T = TypeVar("T")


class TokenizerThreads:
    """Tenants and models take turns. A job cannot be interrupted, so long ones always leave a thread to short ones."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenize")
        self._short_turns = FairSemaphore(SHORT_JOBS_AT_ONCE)
        self._long_turns = FairSemaphore(TOKENIZER_THREADS - 1)

    async def run(self, work: Callable[[], T], *, size: int, tenant: str, model: str = "") -> T:
        """`size` is how many characters or token ids `work` reads."""
        turns = self._short_turns if size <= SHORT_JOB_SIZE else self._long_turns
        await turns.acquire(tenant, model)
        result = asyncio.get_running_loop().run_in_executor(self._threads, work)
        result.add_done_callback(lambda _: turns.release())  # the turn ends with the work, not when a client leaves
        return await outlast_caller(result)
