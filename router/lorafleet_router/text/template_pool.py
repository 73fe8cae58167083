"""The processes of template_worker.py: started when chats need them, kept between chats, and replaced when they die."""

import asyncio
import contextlib
import os
import signal
import sys
from typing import Self

import msgspec
import psutil
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from lorafleet_router.text import template_worker
from lorafleet_router.text.template_worker import HEADER, LIMITS, Reply

FROZEN_SECONDS = 3  # a worker that owes a reply, and uses no CPU time for this long, is killed
# A worker gets only the variables that begin like this, and so none of the server's keys.
INHERITED_VARIABLES = ("PYTHON", "LD_", "LANG", "LC_", "TZ", "HOME")
_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class OverLimit(Exception):
    """A job took more time, memory or stack than it was allowed."""


class WorkerLost(Exception):
    """A worker did not start, froze or died, and its job is not to blame."""


class TemplatePool:
    """Runs each job at once on a worker of its own. The caller limits how many jobs there are, and so the workers."""

    def __init__(self) -> None:
        self.is_used = False  # a server that gets no chat starts no worker
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []

    async def run(self, job: bytes, *, cpu_seconds: float, max_characters: int) -> Reply:
        """`job` is the pickled arguments of `render_chat`. Raises `OverLimit` or `WorkerLost`."""
        self.is_used = True
        message = HEADER.pack(LIMITS.size + len(job)) + LIMITS.pack(cpu_seconds, max_characters) + job
        if self._idle:
            with contextlib.suppress(WorkerLost):
                return await self._run_on(self._idle.pop(), message)
        return await self._run_on_new_worker(message)

    async def aclose(self) -> None:
        self._idle.clear()
        await asyncio.gather(*map(self._discard, list(self._workers)))

    @retry(retry=retry_if_exception_type(WorkerLost), stop=stop_after_attempt(2), reraise=True)
    async def _run_on_new_worker(self, message: bytes) -> Reply:
        worker = await _Worker.spawn()
        self._workers.add(worker)
        return await self._run_on(worker, message)

    async def _run_on(self, worker: "_Worker", message: bytes) -> Reply:
        try:
            reply = await worker.call(message)
        except BaseException:
            await self._discard(worker)
            raise
        if reply.retiring:
            await self._discard(worker)
        else:
            self._idle.append(worker)
        if reply.out_of_memory:
            raise OverLimit
        return reply

    async def _discard(self, worker: "_Worker") -> None:
        self._workers.discard(worker)
        await worker.stop()


class _Worker:
    """One process. Its input closes when the router is gone, which is its sign to exit."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._process = process
        self._input = process.stdin
        self._output = process.stdout
        self._has_started = False
        self._frozen_check: asyncio.TimerHandle

    @classmethod
    async def spawn(cls) -> Self:
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", template_worker.__name__),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env={name: value for name, value in os.environ.items() if name.startswith(INHERITED_VARIABLES)},
                start_new_session=True,  # out of reach of Ctrl-C
            )
        except OSError as error:
            raise WorkerLost(f"its process cannot start: {error}") from None
        return cls(process)

    async def call(self, message: bytes) -> Reply:
        self._watch(cpu_seconds_before=None)
        try:
            if not self._has_started:
                await self._read_reply()
                self._has_started = True
            if self._input.is_closing():
                raise ConnectionError
            self._input.write(message)
            return await self._read_reply()
        except (asyncio.IncompleteReadError, ConnectionError):
            status = await self._process.wait()
        finally:
            self._frozen_check.cancel()
        if self._has_started and -status in (signal.SIGPROF, signal.SIGSEGV):  # out of time, or out of stack
            raise OverLimit
        raise WorkerLost(f"its process froze or died, with status {status}")

    async def stop(self) -> None:
        self._kill()
        self._input.close()
        await self._process.wait()

    async def _read_reply(self) -> Reply:
        [length] = HEADER.unpack(await self._output.readexactly(HEADER.size))
        return _decode_reply(await self._output.readexactly(length))

    def _watch(self, cpu_seconds_before: float | None) -> None:
        loop = asyncio.get_running_loop()
        self._frozen_check = loop.call_later(FROZEN_SECONDS, self._kill_if_frozen, cpu_seconds_before)

    def _kill_if_frozen(self, cpu_seconds_before: float | None) -> None:
        """A deadline on the clock would also kill a worker that is only slow because the machine is busy."""
        with contextlib.suppress(psutil.NoSuchProcess):
            times = psutil.Process(self._process.pid).cpu_times()
            if times.user + times.system == cpu_seconds_before:
                self._kill()
            else:
                self._watch(times.user + times.system)

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
