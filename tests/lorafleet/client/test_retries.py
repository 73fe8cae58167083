"""When both clients retry, against a gRPC server that follows a script."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode

import lorafleet
from lorafleet.client.connection import CHANNEL_OPTIONS
from lorafleet_proto import inference_pb2 as api
from lorafleet_proto import inference_pb2_grpc

HANG = object()


class ScriptedServer(inference_pb2_grpc.InferenceServicer):
    """Each attempt plays the next list of `script`: a text is a piece, a status is a failure, and HANG never ends.

    A number is the `retry-after` of the failure that follows it.
    """

    def __init__(self):
        self.script = []
        self.timeouts = []  # the seconds that each attempt was given
        self.hanging = threading.Event()
        self.cancelled = threading.Event()

    def Generate(self, request, context):
        return next(self.GenerateStream(request, context))

    def GenerateStream(self, request, context):
        self.timeouts.append(context.time_remaining())
        for step in self.script.pop(0):
            if isinstance(step, StatusCode):
                context.abort(step, f"attempt {len(self.timeouts)}")
            elif isinstance(step, int):
                context.set_trailing_metadata([("retry-after", str(step))])
            elif step is HANG:
                if not context.add_callback(self.cancelled.set):  # the call has ended already
                    self.cancelled.set()
                self.hanging.set()
                self.cancelled.wait()
            else:
                yield api.Completion(choices=[api.Choice(text=step)])


@pytest.fixture
def scripted():
    servicer = ScriptedServer()
    server = grpc.server(ThreadPoolExecutor(2))
    inference_pb2_grpc.add_InferenceServicer_to_server(servicer, server)
    servicer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield servicer
    server.stop(None).wait()


@pytest.fixture
def delays(monkeypatch):
    """Notes each wait between attempts, and skips it."""
    noted = []

    async def note(seconds):
        noted.append(seconds)

    monkeypatch.setattr(time, "sleep", noted.append)
    monkeypatch.setattr(asyncio, "sleep", note)
    return noted


def blocking_call(address, texts, **settings):
    with lorafleet.Client(address, **settings) as client:
        texts.append(client.generate("Hi").text)


def blocking_stream(address, texts, **settings):
    with lorafleet.Client(address, **settings) as client:
        for piece in client.generate_stream("Hi"):
            texts.append(piece.text)


def async_call(address, texts, **settings):
    async def run():
        async with lorafleet.AsyncClient(address, **settings) as client:
            texts.append((await client.generate("Hi")).text)

    asyncio.run(run())


def async_stream(address, texts, **settings):
    client = lorafleet.AsyncClient(address, **settings)
    stream = client.generate_stream("Hi")  # made before its event loop exists

    async def run():
        async with client:
            async for piece in stream:
                texts.append(piece.text)

    asyncio.run(run())


every_call = pytest.mark.parametrize("call", [blocking_call, blocking_stream, async_call, async_stream])


@every_call
def test_an_overloaded_or_unavailable_server_is_tried_again(scripted, delays, call):
    scripted.script = [[StatusCode.RESOURCE_EXHAUSTED], [StatusCode.UNAVAILABLE], ["Hello"]]
    texts = []
    call(scripted.address, texts)
    assert texts == ["Hello"]
    assert len(delays) == 2


@every_call
def test_a_call_that_a_draining_server_cancels_is_tried_again(scripted, delays, call):
    scripted.script = [[StatusCode.CANCELLED], ["Hello"]]
    texts = []
    call(scripted.address, texts)
    assert texts == ["Hello"]


def test_a_call_that_is_open_when_its_client_closes_is_not_tried_again(scripted):
    scripted.script = [[HANG], ["Hello"]]
    with ThreadPoolExecutor(1) as thread, lorafleet.Client(scripted.address) as client:
        call = thread.submit(client.generate, "Hi")
        assert scripted.hanging.wait(30)
    assert type(call.exception()) is lorafleet.LorafleetError


@every_call
def test_delays_double_up_to_a_limit_and_the_last_error_is_raised(scripted, delays, call):
    scripted.script = [[StatusCode.RESOURCE_EXHAUSTED]] * 10
    with pytest.raises(lorafleet.OverloadedError, match="attempt 9"):
        call(scripted.address, [], retries=8)
    for delay, longest in zip(delays, [0.25, 0.5, 1, 2, 4, 8, 8, 8], strict=True):
        assert longest / 2 <= delay <= longest
    assert len(set(delays[-3:])) == 3


@every_call
def test_the_wait_that_the_server_asks_for_is_kept_unless_it_is_too_long(scripted, delays, call):
    scripted.script = [[10, StatusCode.RESOURCE_EXHAUSTED], [200, StatusCode.UNAVAILABLE], ["Hello"]]
    with pytest.raises(lorafleet.UnavailableError, match="attempt 2") as raised:
        call(scripted.address, [])
    assert raised.value.retry_after == 200
    [delay] = delays
    assert 10 <= delay <= 10.25


def test_the_client_pings_no_more_often_than_a_grpc_server_allows_by_default():
    assert CHANNEL_OPTIONS["grpc.keepalive_time_ms"] > 5 * 60 * 1000


@every_call
def test_other_errors_are_not_retried(scripted, call):
    scripted.script = [[StatusCode.NOT_FOUND], ["Hello"]]
    with pytest.raises(lorafleet.NotFoundError, match="attempt 1"):
        call(scripted.address, [])


@every_call
def test_a_wait_that_would_pass_the_timeout_is_not_begun(scripted, delays, call):
    scripted.script = [[StatusCode.UNAVAILABLE]] * 7
    with pytest.raises(lorafleet.UnavailableError):
        call(scripted.address, [], timeout=3.9)  # the sixth wait would take at least 4 s
    assert 1 <= len(delays) <= 5


@every_call
def test_the_timeout_covers_all_attempts_together(scripted, call):
    scripted.script = [[StatusCode.UNAVAILABLE], [StatusCode.UNAVAILABLE], ["Hello"]]
    call(scripted.address, [], timeout=9)
    assert scripted.timeouts[2] < 8.8  # the two waits take at least 0.375 s, and gRPC rounds a timeout up


@pytest.mark.parametrize("call", [blocking_stream, async_stream])
def test_a_stream_is_not_retried_after_its_first_piece(scripted, delays, call):
    scripted.script = [[StatusCode.UNAVAILABLE], ["Hel", "lo", StatusCode.UNAVAILABLE], ["Hello"]]
    texts = []
    with pytest.raises(lorafleet.UnavailableError, match="attempt 2"):
        call(scripted.address, texts)
    assert texts == ["Hel", "lo"]


def test_dropping_a_retried_stream_cancels_its_call(scripted, delays):
    scripted.script = [[StatusCode.UNAVAILABLE], ["Hel", HANG]]
    with lorafleet.Client(scripted.address) as client:
        stream = client.generate_stream("Hi")
        assert next(stream).text == "Hel"
        assert scripted.hanging.wait(30)
        del stream
        assert scripted.cancelled.wait(30)


@pytest.mark.parametrize(
    "start", [lambda client: client.generate("Hi"), lambda client: anext(client.generate_stream("Hi"))]
)
def test_cancelling_a_task_cancels_its_call_and_nothing_is_retried(scripted, start):
    scripted.script = [[HANG], ["Hello"]]

    async def run():
        async with lorafleet.AsyncClient(scripted.address) as client:
            task = asyncio.ensure_future(start(client))
            assert await asyncio.to_thread(scripted.hanging.wait, 30)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert await asyncio.to_thread(scripted.cancelled.wait, 30)

    asyncio.run(run())
    assert scripted.script == [["Hello"]]
