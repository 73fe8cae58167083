"""Carries steps to every shard of a group and their replies back, and notices a shard that has gone silent."""

import asyncio
import contextlib
from collections.abc import Sequence

import grpc

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import ShardError
from lorafleet_router.executor.shard_client import ShardClient, as_shard_errors
from lorafleet_router.executor.step_loop import StepLoop

TICK_SECONDS = 0.1  # between the watchdog's checks
HEARTBEAT_TICKS = 10  # an idle shard gets an empty step this often, to find a frozen one before a request comes
MIN_LOAD_TIMEOUT_SECONDS = 60  # a copy of an adapter to the device may take this long, however short --step-timeout is


class StepStream:
    """The `Step` calls of all shards, as one stream. Its group runs `write`, `read` and `watch` side by side."""

    def __init__(self, shards: Sequence[ShardClient], step_loop: StepLoop) -> None:
        self.silent_seconds = 0.0  # without a step's result, while one is due
        self._load_seconds = 0.0  # without a load's result, while one is due
        self._step_loop = step_loop
        self._calls = [shard.open_step_stream() for shard in shards]
        self._unwritten = [asyncio.Queue[pb.StepRequest]() for _ in shards]
        # The replies that wait for those of the other shards: by a load's digest or a step's number, and then by shard.
        self._replies: dict[str | int, dict[int, pb.StepReply]] = {}

    def send(self, step: pb.StepRequest) -> None:
        for queue in self._unwritten:
            queue.put_nowait(step)

    def close(self) -> None:
        for call in self._calls:
            call.cancel()

    async def write(self, shard: int) -> None:
        """Writes the queued steps to one shard. It never returns: if the stream ends, it is `read` that learns why."""
        call = self._calls[shard]
        queue = self._unwritten[shard]
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            while True:
                await call.write(await queue.get())
        await asyncio.Future()

    async def read(self, shard: int) -> None:
        """Passes one shard's replies on until its stream ends, and then raises why it did."""
        call = self._calls[shard]
        with as_shard_errors():
            while isinstance(reply := await call.read(), pb.StepReply):
                self._receive(shard, reply)
        raise ShardError(grpc.StatusCode.UNAVAILABLE, "it closed the step stream")

    async def watch(self, step_timeout: float) -> None:
        """The watchdog, which raises if a step or a load is overdue.

        It counts its own ticks and reads no clock, so that a pause of the router is not held against the shards.
        """
        scheduler = self._step_loop.scheduler
        idle_ticks = 0
        who = "a shard" if len(self._calls) > 1 else "it"
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.silent_seconds = self.silent_seconds + TICK_SECONDS if scheduler.in_flight else 0
            self._load_seconds = self._load_seconds + TICK_SECONDS if scheduler.pages.loading else 0
            if self.silent_seconds > step_timeout:
                message = f"{who} was silent for {step_timeout:g} s (--step-timeout)"
                raise ShardError(grpc.StatusCode.UNAVAILABLE, message)
            if self._load_seconds > max(step_timeout, MIN_LOAD_TIMEOUT_SECONDS):
                raise ShardError(grpc.StatusCode.UNAVAILABLE, f"a load took over {self._load_seconds:.0f} s")
            idle_ticks = 0 if scheduler.in_flight else idle_ticks + 1
            if idle_ticks >= HEARTBEAT_TICKS:
                self._step_loop.send_steps(even_empty=True)
                idle_ticks = 0

    def _receive(self, shard: int, reply: pb.StepReply) -> None:
        """A step or a load is done when every shard has done it."""
        is_load = reply.HasField("loaded")
        key = reply.loaded.digest if is_load else reply.result.step
        replies = self._replies.setdefault(key, {})
        replies[shard] = reply
        if len(replies) < len(self._calls):
            return
        del self._replies[key]
        if is_load:
            self._load_seconds = 0
            # If the load failed on any shard, it has failed. Any error sorts after the empty one.
            loads = [shard_reply.loaded for shard_reply in replies.values()]
            self._step_loop.receive_load(max(loads, key=lambda load: load.error))
        else:
            self.silent_seconds = 0
            self._step_loop.receive_step(replies[0].result)  # only the first shard samples
