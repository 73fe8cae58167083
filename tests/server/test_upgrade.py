"""A rolling upgrade: clients with their default settings go from a draining server to its successor, and none fails."""

import asyncio
import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
from grpc import insecure_channel
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import lorafleet
from tests.support.proxy import Proxy
from tests.support.server import Server, wait_for

POOLED = 5  # idle connections in one client, which is more than the three tries that OpenAI's client makes
LONG = 1000  # tokens


def ask_openai(client):
    return client.completions.create(model="a", prompt="Hi", max_tokens=1).usage.completion_tokens


def ask_lorafleet(client):
    return client.generate("Hi", adapter="a", max_tokens=1).usage.completion_tokens


@contextlib.contextmanager
def steady_traffic(http, grpc):
    """Each kind of client sends one request after another until the block ends, where any failure is raised.

    The block is given a function that waits until each kind has had some more answers.
    """
    answers = Counter()
    done = threading.Event()

    def repeat(name, ask, client):
        with client:
            while not done.is_set():
                answers[name] += ask(client)

    async def repeat_async():
        async def work(client):
            while not done.is_set():
                completion = await client.generate("Hi", adapter="a", max_tokens=1)
                answers["async"] += completion.usage.completion_tokens

        async with lorafleet.AsyncClient(grpc.address) as client:
            await asyncio.gather(*(work(client) for _ in range(4)))

    def wait_for_answers():
        wanted = answers + Counter({"openai": 5, "blocking": 5, "async": 20})
        wait_for(lambda: answers >= wanted or any(sender.done() for sender in senders))

    with ThreadPoolExecutor(3) as threads:
        senders = [
            threads.submit(
                repeat, "openai", ask_openai, openai.OpenAI(base_url=f"http://{http.address}/v1", api_key="-")
            ),
            threads.submit(repeat, "blocking", ask_lorafleet, lorafleet.Client(grpc.address)),
            threads.submit(asyncio.run, repeat_async()),
        ]
        try:
            yield wait_for_answers
        finally:
            done.set()
        for sender in senders:
            sender.result()


def test_no_request_fails_while_a_service_moves_from_a_draining_server_to_a_new_one(tiny, server):
    with (
        Server(tiny, "--drain-timeout", 200, "--step-timeout", 200, faults=["slow-steps"]) as old,
        Proxy(old.port) as http,
        Proxy(old.grpc_port) as grpc,
        openai.OpenAI(base_url=f"http://{http.address}/v1", api_key="-") as pooling,
        lorafleet.Client(grpc.address) as streaming,
        insecure_channel(grpc.address) as watcher,
        ThreadPoolExecutor(1) as thread,
    ):
        # Responses that are open together each have a connection, which stays in the pool once they are read.
        for response in [pooling.models.with_streaming_response.list().__enter__() for _ in range(POOLED)]:
            response.read()
        assert http.connections == POOLED
        health = HealthStub(watcher).Watch(HealthCheckRequest())
        wait_for(lambda: next(health).status == HealthCheckResponse.SERVING)
        http_stream = old.stream("a", "Hi", LONG).read(1)
        grpc_stream = streaming.generate_stream("Hi", max_tokens=LONG, ignore_eos=True)
        first_piece = next(grpc_stream)
        grpc_unary = thread.submit(streaming.generate, "Hi", max_tokens=LONG, ignore_eos=True)
        endless = old.stream("a", "Hi", 16000).read(1)  # holds the drain open
        wait_for(lambda: old.metrics()["requests_running"] == 4)

        with steady_traffic(http, grpc) as wait_for_answers:
            wait_for_answers()
            http.backend = server.port
            grpc.backend = server.grpc_port
            old.process.terminate()
            wait_for(lambda: old.status("/health") == 503)
            assert next(health).status == HealthCheckResponse.NOT_SERVING
            assert ask_openai(pooling) == 1
            assert ask_lorafleet(streaming) == 1
            wait_for_answers()

        assert (old.status("/live"), old.status("/metrics")) == (200, 200)
        old.fault("slow-steps", on=False)
        assert (len(http_stream.read().tokens), http_stream.error) == (LONG, None)
        assert sum(len(piece.token_ids) for piece in (first_piece, *grpc_stream)) == LONG
        assert grpc_unary.result().usage.completion_tokens == LONG
        endless.close()
        assert old.process.wait(30) == 0
        assert "Traceback" not in old.log
