"""Steps to a first token, through the real scheduler, step stream and pool, on a device whose pace the test sets."""

import queue
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.scheduler.sequence import BASE, Sequence
from lorafleet_shard.service import Shard
from tests.support.stack import Stack

PATIENCE = 30  # seconds, which only a failing test waits


class GatedDevice:
    """As on a GPU, a step ends some time after its launch: here, when `finish_step` says so.

    A copy takes part of a step, so one that waited for a step ends after that step's result is in.
    """

    def __init__(self):
        self.launched = []  # for each step, the slots that it reads
        self.finished = 0
        self.reported = 0
        self.copy_waits_for = 0  # a number of steps
        self.changed = threading.Condition()

    def launch(self, slots):
        with self.changed:
            self.launched.append(slots)
            self.changed.notify_all()

    def finish_step(self):
        with self.changed:
            self.finished += 1
            self.changed.notify_all()

    def report_step(self):
        with self.changed:
            self.reported += 1
            self.changed.notify_all()

    def record_event(self):
        """An event here is the number of steps that were launched before it."""
        return None if on_copy_thread() else len(self.launched)  # copies have a stream of their own

    def wait_event(self, event):
        if event is None:
            return
        with self.changed:
            if on_copy_thread():
                self.copy_waits_for = event
                self.changed.notify_all()
                self.changed.wait_for(lambda: self.reported >= event)
            else:
                self.changed.wait_for(lambda: self.finished >= event)


def on_copy_thread():
    return threading.current_thread().name.startswith("adapter-copy")


class BusyServer:
    """Has two adapter slots, and a base request that keeps two steps in flight."""

    def __init__(self, tiny):
        self.stack = Stack(tiny, "cpu", slots=2)
        self.scheduler = self.stack.scheduler
        self.device = GatedDevice()
        self.races = []
        self._ids = count()
        self._sent = 0
        self._row_slots = {}
        self._unreported_copies = 0
        self._requests = queue.SimpleQueue()
        self._reader = ThreadPoolExecutor(1)
        self._watch_runner()
        shard = Shard(pb.Launch(shards=1, cache_dir=str(self.stack.cache_dir)))
        shard._device = self.stack.device
        shard._runner = self.stack.runner
        shard._loader = SimpleNamespace(restore=None)
        shard._thread = ThreadPoolExecutor(1)
        self._replies = shard.Step(iter(self._requests.get, None), context=None)
        self._reply = self._reader.submit(next, self._replies)
        self.submit(None, new_tokens=100)
        self._settle()

    def submit(self, name, new_tokens):
        adapter = self.stack.prepare(name) if name else BASE
        sequence = Sequence(
            id=next(self._ids),
            adapter=adapter,
            tokens=array("i", [5, 6]),
            max_length=2 + new_tokens,
            sampling=pb.Sampling(),
            end_tokens=frozenset(),
        )
        self.scheduler.submit(sequence)
        return sequence.id

    def steps_to_first_token(self, sequence):
        for steps in range(1, 10):
            self.device.finish_step()
            outputs = self.scheduler.step_done(self._next_reply().result)
            self.device.report_step()
            self._settle()
            if sequence in [output.sequence for output in outputs]:
                return steps
        pytest.fail("the request got no token")

    def close(self):
        self._requests.put(None)
        for _ in self.scheduler.in_flight:
            self.device.finish_step()
            self.device.report_step()

    def _settle(self):
        """Sends what the scheduler has, and takes the result of each copy that need not wait for the device."""
        device = self.device
        while step := self.scheduler.next_step():
            self._requests.put(step)
            self._sent += 1

        def settled():
            copying = len(self.scheduler.pages.loading) > self._unreported_copies
            return len(device.launched) == self._sent and (not copying or device.copy_waits_for > device.reported)

        with device.changed:
            assert device.changed.wait_for(settled, PATIENCE)
        while self._unreported_copies:
            loaded = self._next_reply().loaded
            assert loaded.digest and not loaded.error
            self._unreported_copies -= 1
            self.scheduler.adapter_ready(loaded)

    def _next_reply(self):
        reply = self._reply.result(PATIENCE)
        self._reply = self._reader.submit(next, self._replies)
        return reply

    def _watch_runner(self):
        device = self.device
        runner = self.stack.runner
        launch = runner.launch
        copy = runner.workspace.pool._copy

        def watched_launch(step):
            self._row_slots |= {start.row: start.slot for start in step.starts}
            device.launch({self._row_slots[row] for row in step.rows})
            return launch(step)

        def watched_copy(load, path):
            self.races += [load for slots in device.launched[device.finished :] if load.slot in slots]
            copy(load, path)
            with device.changed:
                self._unreported_copies += 1
                device.changed.notify_all()

        self.stack.device.record_event = device.record_event
        self.stack.device.wait_event = device.wait_event
        runner.launch = watched_launch
        runner.workspace.pool._copy = watched_copy


@pytest.fixture
def busy(tiny):
    server = BusyServer(tiny)
    yield server
    server.close()


def test_a_cold_adapter_takes_one_step_more_than_a_resident_one(busy):
    steps = [busy.steps_to_first_token(busy.submit(name, new_tokens=1)) for name in ["a", "a", "b", "c"]]
    assert steps == [4, 3, 4, 4]
    assert busy.scheduler.totals.adapter_evictions == 1
    assert not busy.races


def test_a_load_waits_for_the_steps_that_still_read_the_adapter_it_evicts(busy):
    busy.steps_to_first_token(busy.submit("a", new_tokens=50))
    cancelled = busy.submit("b", new_tokens=50)
    busy.steps_to_first_token(cancelled)
    busy.scheduler.cancel(cancelled)
    steps = busy.steps_to_first_token(busy.submit("c", new_tokens=1))
    assert not busy.races
    assert steps == 5
