"""Drives the scheduler from the event loop: feeds it events, sends its steps, and wakes the readers of its tokens."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import RequestError
from lorafleet_router.scheduler.core import Scheduler
from lorafleet_router.scheduler.sequence import Failure, Sequence, SequenceOutput
from lorafleet_router.telemetry.histogram import ROWS, Histogram

# Readers woken in one turn of the event loop. Sending a step takes several turns, so each must be short.
DELIVERY_SLICE = 8
Period = tuple[float, float]  # on the monotonic clock


class OutputQueue:
    """One request's outputs. Those that pile up while its reader is busy are read, and so written, together."""

    def __init__(self, every_token: bool, arrived: float = 0) -> None:
        self.every_token = every_token  # or only at the end
        self.outputs: list[SequenceOutput | RequestError] = []
        self.filled = asyncio.Event()
        self.submitted = time.monotonic()
        self.arrived = arrived or self.submitted
        self.started = 0.0
        self.first_token = 0.0
        self.copy: Period = (0, 0)  # when its adapter came to the device

    async def read(self) -> list[SequenceOutput | RequestError]:
        await self.filled.wait()
        self.filled.clear()
        outputs = self.outputs
        self.outputs = []
        return outputs


class StepLoop:
    def __init__(self, capacity: pb.Capacity) -> None:
        self.scheduler = Scheduler(capacity)
        self.send: Callable[[pb.StepRequest], None] | None = None  # None while there is no shard
        self.work_arrived = asyncio.Event()
        self.queue_seconds = Histogram()
        self.first_token_seconds = Histogram()
        self.copy_seconds = Histogram()
        self.batch_size = Histogram(ROWS)
        self._copying: dict[str, tuple[int, float]] = {}  # by digest, the slot and when it began
        self._copies: dict[int, Period] = {}  # by slot, the last one
        self._mailboxes: dict[int, OutputQueue] = {}
        self._groups: dict[int, list[Sequence]] = {}  # whose first sequence has yet to yield, by its id
        self._due: OrderedDict[OutputQueue, None] = OrderedDict()

    def submit(self, groups: list[list[Sequence]], every_token: bool, arrived: float = 0) -> OutputQueue:
        """A group shares a prompt. Its first sequence goes ahead, so that the others find its blocks cached."""
        queue = OutputQueue(every_token, arrived)
        for group in groups:
            self._mailboxes |= {sequence.id: queue for sequence in group}
            self.scheduler.submit(group[0])
            if group[1:]:
                self._groups[group[0].id] = group
        self.work_arrived.set()
        return queue

    def cancel(self, sequence_id: int, error: RequestError | None = None) -> None:
        """Harmless if the sequence has ended."""
        if sequence_id in self.scheduler.sequences:
            self.scheduler.cancel(sequence_id)
            self.work_arrived.set()
            if error:
                self._post(sequence_id, error, last=True)
        self._mailboxes.pop(sequence_id, None)
        self._groups.pop(sequence_id, None)

    def fail_all(self, status: int, message: str) -> None:
        """Leaves the scheduler alone, as it may be what broke. Each reader cancels its own sequence."""
        for sequence_id in list(self._mailboxes):
            self._post(sequence_id, RequestError(status, message), last=True)

    def send_steps(self, even_empty: bool = False) -> None:
        """With `even_empty`, at least one."""
        while self.send and (step := self.scheduler.next_step(even_empty)):
            self.send(step)
            even_empty = False
            self._measure(step)

    def receive(self, reply: pb.StepReply) -> None:
        loaded = reply.HasField("loaded")
        if loaded and (copy := self._copying.pop(reply.loaded.digest, None)) and not reply.loaded.error:
            began, ended = self._copies[copy[0]] = copy[1], time.monotonic()
            self.copy_seconds.observe(ended - began)
        outputs = self.scheduler.adapter_ready(reply.loaded) if loaded else self.scheduler.step_done(reply.result)
        for output in outputs if self._groups else ():
            if isinstance(output, SequenceOutput) and (group := self._groups.pop(output.sequence, None)):
                for follower in reversed(group[1:]):
                    follower.block_hashes = group[0].block_hashes[:]
                    self.scheduler.submit(follower, first=True)
        self.send_steps()
        self.deliver(outputs, 500)

    def deliver(self, outputs: Iterable[SequenceOutput | Failure], failure_status: int) -> None:
        for output in outputs:
            if isinstance(output, Failure):
                self._post(output.sequence, RequestError(failure_status, output.reason), last=True)
            else:
                self._post(output.sequence, output, last=output.finish is not None)

    def _measure(self, step: pb.StepRequest) -> None:
        now = time.monotonic()
        if rows := len(step.rows):
            self.batch_size.observe(rows)
        for load in step.loads:
            self._copying[load.digest] = load.slot, now
        for start in step.starts:
            if (queue := self._mailboxes.get(start.sequence)) and not queue.started:
                queue.started, queue.copy = now, self._copies.get(start.slot, queue.copy)
                self.queue_seconds.observe(now - queue.submitted)

    def _post(self, sequence_id: int, output: SequenceOutput | RequestError, last: bool) -> None:
        queue = self._mailboxes.pop(sequence_id, None) if last else self._mailboxes.get(sequence_id)
        if queue is None:
            return
        queue.outputs.append(output)
        if not queue.first_token and isinstance(output, SequenceOutput):
            queue.first_token = time.monotonic()
            self.first_token_seconds.observe(queue.first_token - queue.arrived)
        if queue.every_token or last:
            if not self._due:
                asyncio.get_running_loop().call_soon(self._wake_some)
            self._due[queue] = None

    def _wake_some(self) -> None:
        for _ in range(min(DELIVERY_SLICE, len(self._due))):
            self._due.popitem(last=False)[0].filled.set()
        if self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)
