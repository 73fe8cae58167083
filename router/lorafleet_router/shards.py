"""One shard process and the calls to it. Each call has a deadline, and ends at once if the process dies."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self, TypeVar

import grpc
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message

from lorafleet_proto import CHANNEL_OPTIONS, shard_pb2_grpc
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.engine import Engine

TICK = 0.1  # seconds
HEARTBEAT_TICKS = 10  # an idle shard gets an empty step this often, so that a frozen one is found before a request is
LEAST_LOAD_SECONDS = 60
OUTPUT_BYTES = 16384
T = TypeVar("T")


class ShardError(Exception):
    """UNAVAILABLE means that the process is dead or frozen; any other code is the shard's own answer."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class Shard:
    def __init__(self, process: asyncio.subprocess.Process, address: str) -> None:
        self.pid = process.pid
        self.silence = 0.0  # seconds without a result while one is due
        self._load_silence = 0.0
        self._process = process
        self._exit = asyncio.ensure_future(process.wait())
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = shard_pb2_grpc.ShardStub(self._channel)

    @classmethod
    async def spawn(cls, command: Iterable[str], launch: pb.Launch, output: Callable[[bytes], None]) -> Self:
        """Its output is always drained, so no write can stall it. Its input closes when the router is gone."""
        loop, (read, write) = asyncio.get_running_loop(), os.pipe()

        def drain() -> None:
            if data := os.read(read, OUTPUT_BYTES):
                output(data)
            else:
                loop.remove_reader(read)
                os.close(read)

        loop.add_reader(read, drain)
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                MessageToJson(launch, indent=None),
                stdin=asyncio.subprocess.PIPE,
                stdout=write,
                stderr=write,
                start_new_session=True,  # out of reach of Ctrl-C
            )
        finally:
            os.close(write)
        return cls(process, launch.address)

    async def call(self, method: str, request: Message, seconds: float) -> Any:
        if self._exit.done():
            raise self._death()
        return await self._first(getattr(self._stub, method)(request, timeout=seconds, wait_for_ready=True))

    async def run_steps(self, engine: Engine, step_timeout: float) -> None:
        """Serves the engine until the shard fails, and raises why."""
        stream = self._stub.Step()
        outgoing: asyncio.Queue[pb.StepRequest] = asyncio.Queue()

        async def write() -> None:
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                while True:
                    await stream.write(await outgoing.get())
            await asyncio.Future()  # the stream has ended, and `read` will say why

        async def read() -> None:
            while (reply := await stream.read()) is not grpc.aio.EOF:
                if reply.HasField("loaded"):
                    self._load_silence = 0
                else:
                    self.silence = 0
                engine.receive(reply)
            raise ShardError(grpc.StatusCode.UNAVAILABLE, "it closed the step stream")

        async def schedule() -> None:
            while True:
                engine.work_arrived.clear()
                engine.send_steps()
                await engine.work_arrived.wait()

        engine.send = outgoing.put_nowait
        try:
            await self._first(write(), read(), schedule(), self._watch(engine, step_timeout))
        finally:
            engine.send = None
            stream.cancel()

    async def stop(self) -> None:
        """Kills it, since it holds nothing that is worth saving."""
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await asyncio.wait([self._exit], timeout=30)  # a process stuck in a GPU driver cannot die yet
        await self._channel.close()

    async def _watch(self, engine: Engine, step_timeout: float) -> None:
        """Counts ticks, not the clock, so that a pause of the router itself is not held against the shard."""
        scheduler, idle_ticks = engine.scheduler, 0
        while True:
            await asyncio.sleep(TICK)
            self.silence = self.silence + TICK if scheduler.in_flight else 0
            self._load_silence = self._load_silence + TICK if scheduler.pages.loading else 0
            if self.silence > step_timeout:
                raise ShardError(grpc.StatusCode.UNAVAILABLE, f"it was silent for {step_timeout:g} s (--step-timeout)")
            if self._load_silence > max(step_timeout, LEAST_LOAD_SECONDS):
                raise ShardError(grpc.StatusCode.UNAVAILABLE, f"a load took over {self._load_silence:.0f} s")
            idle_ticks = 0 if scheduler.in_flight else idle_ticks + 1
            if idle_ticks >= HEARTBEAT_TICKS:
                engine.send_steps(even_empty=True)
                idle_ticks = 0

    async def _first(self, *work: Awaitable[T]) -> T:
        """The outcome of whichever ends first, unless the process does."""
        tasks = [asyncio.ensure_future(job) for job in work]
        try:
            await asyncio.wait([*tasks, self._exit], return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                if task.done() and not task.cancelled():
                    return task.result()
            raise self._death()
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:  # the exit status says more, and is about to arrive
                await asyncio.wait([self._exit], timeout=1)
                if self._exit.done():
                    raise self._death() from None
            raise ShardError(error.code(), error.details() or error.code().name) from None
        finally:
            for task in tasks:
                task.cancel()

    def _death(self) -> ShardError:
        status = self._process.returncode or 0
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return ShardError(grpc.StatusCode.UNAVAILABLE, f"it {how}")
