"""Crowds of clients: every request ends, and gives back its KV blocks, adapter pages, memory and descriptors."""

import asyncio
import json
import os
import random
import resource
import socket
from collections import Counter
from types import SimpleNamespace

import aiohttp
import psutil
import pytest

from lorafleet_router.api.http.listener import raise_file_limit
from lorafleet_router.telemetry.logs import MAX_WAITING_BYTES
from tests.support.models import TinyModel, prompt
from tests.support.server import Server, assert_matches_peft, body, together, wait_for

NAMES = [f"customer-{i}" for i in range(8)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = TinyModel(tmp_path_factory.mktemp("load"), max_position_embeddings=16384, **shape)
    for name in NAMES:
        model.add_adapter(name, 16)
    return model


@pytest.fixture(scope="module")
def server(model):
    """Room for three of the eight adapters, and a log pipe that is full from the end of start-up on."""
    read, write = os.pipe()
    flags = "--memory-limit 100MiB --adapter-memory-fraction 0.0017 --adapter-cache-size 500KiB --max-batch-size 8"
    with Server(model, *flags.split(), "--client-timeout", 3, faults=(), stdout=write, stderr=write) as server:
        filler = os.open(f"/proc/self/fd/{write}", os.O_WRONLY | os.O_NONBLOCK)  # leaves the server's end blocking
        with pytest.raises(BlockingIOError):
            while True:
                os.write(filler, b"x")
        yield server
    for descriptor in (read, write, filler):
        os.close(descriptor)


def file_limit(soft, hard):
    """A `preexec_fn` that sets the child's limit on open files."""
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def crowd(server, client, count, at_once):
    """The results of `client(session, number)` for `count` numbers, of which `at_once` run at a time."""

    async def run():
        turns = asyncio.Semaphore(at_once)

        async def one(number):
            async with turns:
                return await client(session, number)

        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        async with aiohttp.ClientSession(server.url, connector=connector) as session:
            return await asyncio.gather(*map(one, range(count)))

    raise_file_limit()
    return asyncio.run(run())


@pytest.mark.slow
def test_2000_requests_finish_over_8_adapters_with_room_for_3(model, server):
    async def client(session, number):
        dice = random.Random(number)
        name = dice.choice([*NAMES, None])
        leaves = number % 4 == 3
        ids = prompt(10_000 if number % 500 == 0 else dice.randint(1, 120), seed=number % 40)
        request = body(name, ids, 500 if leaves else 4, stream=leaves and dice.random() < 0.5)
        try:
            async with (
                asyncio.timeout(dice.random() * 0.02 if leaves else 100),
                session.post("/v1/completions", json=request) as response,
            ):
                assert response.status == 200
                answer = await response.read()
        except TimeoutError:
            assert leaves
        return None if leaves else (name, ids, json.loads(answer))

    results = crowd(server, client, 200, at_once=1) + crowd(server, client, 1800, at_once=100)
    answers = [result for result in results if result]
    assert [answer["usage"]["completion_tokens"] for _, _, answer in answers] == [4] * 1500
    for name, ids, answer in [*answers[:1], *answers[7::25]]:
        assert_matches_peft(model, name, ids, answer)
    server.wait_until_idle()
    metrics = server.metrics()
    assert (metrics["adapters_resident"], metrics["shard_restarts_total"], server.status("/health")) == (3, 0, 200)
    assert metrics["adapter_evictions_total"] > 100


@pytest.mark.slow
def test_log_lines_that_nobody_reads_are_dropped_and_counted(model, server):
    model.copy_adapter(NAMES[0], "broken", layer_replication=[[0, 1]])
    for _ in range(MAX_WAITING_BYTES // 1_800_000 + 1):  # which is what each noise writes
        server.fault("noise")
        server.complete(None, [5], 1)
    dropped = wait_for(lambda: server.metrics()["log_lines_dropped_total"])
    assert {server.refusal("broken")[0] for _ in range(300)} == {400}
    assert server.metrics()["log_lines_dropped_total"] > dropped


@pytest.mark.slow
def test_a_shard_can_write_a_megabyte_of_noise_and_restart_while_the_log_is_full(server):
    server.fault("noise")
    assert len(server.tokens(NAMES[0], prompt(5))) == 8
    assert server.metrics()["shard_restarts_total"] == 0
    assert not (server.scratch / "noise").exists()
    server.shard.kill()
    assert len(server.tokens(NAMES[0], prompt(5))) == 8


@pytest.mark.slow
def test_4096_requests_at_once_are_all_served_above_a_soft_limit_of_1024_files(model):
    async def release_when_all_are_open():
        while (await asyncio.to_thread(server.metrics))["requests_waiting"] < 4096 - 8:
            assert await asyncio.to_thread(server.status, "/live") == 200
        server.fault("hung-step", on=False)
        return 200

    async def client(session, number):
        if number == 0:
            return await release_when_all_are_open()
        async with session.post("/v1/completions", json=body(None, [5], 1)) as response:
            return response.status

    with Server(model, "--max-batch-size", 8, faults=(), preexec_fn=file_limit(1024, 8192)) as server:
        server.fault("hung-step")
        statuses = crowd(server, client, 4097, at_once=4097)
        assert Counter(statuses) == {200: 4097}
        server.wait_until_idle()


@pytest.mark.slow
def test_under_a_hard_limit_of_1024_files_every_client_gets_an_answer_or_a_429(model):
    async def client(session, number):
        async with session.post("/v1/completions", json=body(None, [5], 2, stream=number % 2 == 0)) as response:
            data = await response.read()
            if response.status == 429 and (server.scratch / "hung-step").exists():
                assert b"open-file limit" in data
                server.fault("hung-step", on=False)
            return response.status, response.headers.get("Retry-After")

    with Server(model, faults=(), preexec_fn=file_limit(1024, 1024)) as server:
        assert "open-file limit of 1024 leaves room for 748 requests" in server.log
        server.fault("hung-step")
        assert set(crowd(server, client, 4096, at_once=4096)) == {(200, None), (429, "1")}
        grpc_port = server.grpc_port
        silent = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(1100)]
        silent += [socket.create_connection(("127.0.0.1", grpc_port)) for _ in range(300)]
        server.shard.kill()  # the router has kept descriptors for a new one
        assert len(server.tokens(NAMES[0], [5])) == 8
        assert silent[0].recv(100).startswith(b"HTTP/1.1 503")
        for connection in silent:
            connection.close()


@pytest.mark.slow
def test_a_cold_adapter_starts_before_16_more_of_200_queued_requests_finish(model, server):
    def finished():
        metrics = server.metrics()
        return 200 - metrics["requests_waiting"] - metrics["requests_running"]

    model.add_adapter("cold")
    server.fault("hung-step")
    server.fault("slow-steps")
    queued = [server.send("/v1/completions", body(NAMES[0], prompt(5), 20)) for _ in range(200)]
    wait_for(lambda: finished() == 0)
    server.fault("hung-step", on=False)
    before = wait_for(finished)
    cold = server.stream("cold", prompt(5), 2000).read(1)
    assert finished() + 1 - before < 16
    assert server.status("/health") == 200  # saturated is not unhealthy
    for client in (cold, *queued):
        client.close()
    server.fault("slow-steps", on=False)
    server.wait_until_idle()


def test_25_requests_that_each_fill_the_context_all_finish(tiny):
    with Server(tiny, "--max-total-tokens", 100, "--max-batch-total-tokens", 400) as server:
        requests = [([None, "a", "b"][i % 3], prompt(20 + 3 * i, i)) for i in range(25)]
        answers = together(lambda request: server.complete(*request, 100 - len(request[1])), requests)
        for request, answer in zip(requests, answers, strict=True):
            assert answer["usage"]["total_tokens"] == 100
            assert_matches_peft(tiny, *request, answer)
        metrics = server.metrics()
        assert metrics["preemptions_total"] > 0
        assert metrics["shard_restarts_total"] == 0


@pytest.mark.slow
def test_memory_descriptors_disk_and_series_level_off_over_500_adapters(model, server):
    def packed_bytes():
        return sum(file.stat().st_size for file in (server.scratch / "cache").glob("packed-*/*"))

    def usage():
        server.wait_until_idle()
        wait_for(lambda: packed_bytes() <= 500 << 10)
        processes = [psutil.Process(server.process.pid), *server.descendants]
        return SimpleNamespace(
            memory=sum(process.memory_info().rss for process in processes),
            descriptors=sum(process.num_fds() for process in processes),
            series=Counter(sample.name for sample in server.samples()),  # one for each set of labels
        )

    def use(numbers):
        for number in numbers:
            model.copy_adapter(NAMES[0], f"many/{number}", lora_alpha=number + 1)
            assert len(server.tokens(f"many/{number}", [5], 1)) == 1
            assert server.refusal(f"missing/{number}")[0] == 404

    use(range(100))
    before = usage()
    assert before.series["lorafleet_adapter_requests_total"] == 100 + 1  # the default cap, and one for all others
    use(range(100, 500))
    after = usage()
    assert after.series == before.series
    assert after.memory - before.memory < 400 * 50_000 / 2  # half of what keeping each adapter once would take
    assert after.descriptors <= before.descriptors + 2


@pytest.mark.slow
def test_waiting_requests_keep_their_prompts_as_packed_ids_only(server):
    router = psutil.Process(server.process.pid)
    data = json.dumps(body(None, [300] * 10_000, 1)).encode()
    server.fault("hung-step")
    before = router.memory_info().rss
    clients = []
    for count in range(1, 201):
        clients.append(server.send("/v1/completions", data))
        wait_for(lambda count=count: sum(map(server.metrics().get, ("requests_waiting", "requests_running"))) == count)
    assert router.memory_info().rss - before < 200 * 10_000 * 16  # a list of Python's integers takes 40 for each
    for client in clients:
        client.close()
    server.fault("hung-step", on=False)
    server.wait_until_idle()


@pytest.mark.slow
def test_a_client_that_stops_reading_is_cut_off(server):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", server.port))
        fields = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
        data = json.dumps(fields | {"stream": True, "ignore_eos": True}).encode()
        before = server.metrics()["generated_tokens_total"]
        client.sendall(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
        )
        wait_for(lambda: server.metrics()["requests_running"])
        server.wait_until_idle()
        assert server.metrics()["generated_tokens_total"] - before < 16000
