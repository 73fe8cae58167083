"""How a server starts, fails to start, drains and stops."""

import os
import re
import signal
import socket
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from tests.support.models import prompt
from tests.support.server import Server, assert_matches_peft, run_lorafleet, wait_for


def failed_start(model, *flags, **options):
    """The log of a server that must exit with status 1."""
    with Server(model, *flags, wait=False, **options) as server:
        assert server.process.wait(120) == 1
        return server.log


def budget(text):
    return re.search(r"Memory budget:\n(  .*\n)+", text)[0]


def test_live_but_unready_until_warm_then_a_drain_at_sigterm_to_the_group(tiny):
    with Server(tiny, "--drain-timeout", 4, faults=["slow-start", "slow-steps"], wait=False, forked=False) as server:
        wait_for(lambda: "Loading weights: 100%" in server.log)
        assert server.status("/live") == 200
        assert server.status("/health") == 503
        assert server.refusal("a")[0] == 503
        assert server.send("/v1/models").getresponse().will_close  # so that a retry may reach another replica
        server.fault("slow-start", on=False)
        server.wait_until_healthy()

        short = server.stream("a", prompt(5), 60).read(1)
        long = server.stream("a", prompt(5), 9000).read(1)
        children = psutil.Process(server.process.pid).children(recursive=True)
        os.killpg(server.process.pid, signal.SIGTERM)
        wait_for(lambda: server.status("/health") == 503, 1)
        assert server.status("/live") == 200
        assert server.refusal("a") == (503, "the server is shutting down")
        assert (len(short.read().tokens), short.error) == (60, None)
        assert "--drain-timeout" in long.read().error["message"]
        assert server.process.wait(30) == 0
        wait_for(lambda: not any(child.is_running() and child.status() != "zombie" for child in children), 10)
        assert "Traceback" not in server.log
        assert not [*server.scratch.glob("lorafleet-*"), *server.scratch.glob("cache/packed-*")]


@pytest.mark.slow
def test_a_drain_waits_for_a_finished_answer_that_is_still_being_read(tiny):
    fields = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    with Server(tiny) as server:
        client = server.send("/v1/chat/completions", fields | {"n": 20, "max_tokens": 250})
        response = client.getresponse()
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(3)
        assert b'"completion_tokens":5000' in response.read()
        assert server.process.wait(30) == 0


def test_ctrl_c_during_start_up_ends_it_quietly(tiny):
    with Server(tiny, wait=False, forked=False) as server:
        wait_for(lambda: psutil.Process(server.process.pid).children())
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_an_error_in_warm_up_shows_its_real_cause(tiny):
    log = failed_start(tiny, faults=["broken-warm-up"])
    assert "ZeroDivisionError: a planted bug" in log
    assert "memory" not in log.lower()


@pytest.mark.slow
def test_a_pool_that_cannot_fit_stops_the_start_and_the_cure_works_as_planned(tiny):
    flags = ["--memory-limit", "12MiB", "--adapter-memory-fraction", "0.95"]
    log = failed_start(tiny, *flags)
    assert "Traceback" not in log
    assert all(word in budget(log) for word in ("weights", "scratch", "adapters", "KV cache"))
    flags += re.search(r"would work: (--adapter-memory-fraction [\d.]+)", log)[1].split()
    with Server(tiny, *flags) as server:
        assert_matches_peft(tiny, "a", prompt(9), server.complete("a", prompt(9)))
        planned = run_lorafleet("plan", tiny.folder, "--device", "cpu", *flags)
        assert planned.returncode == 0, planned.stderr
        assert budget(planned.stdout) == budget(server.log)
        assert "shrank" in planned.stdout


@pytest.mark.slow
def test_warm_up_that_runs_out_of_memory_tries_again_with_less(tiny):
    with Server(tiny, faults=["warm-up-out-of-memory"]) as server:
        assert "Warm-up ran out of memory" in server.log
        assert len(server.tokens("a", prompt(5))) == 8


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use_is_named(tiny, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        log = failed_start(tiny, flag, taken.getsockname()[1])
    assert flag in log
    assert "Traceback" not in log


def test_a_wrong_path_is_named(tiny, tmp_path):
    assert "--adapter-dir: '/no/such' is not a folder" in failed_start(tiny, "--adapter-dir", "/no/such")
    assert "neither a folder nor a Hub id" in failed_start(SimpleNamespace(folder="./no/such", adapters=tmp_path))
    assert "name the folder above it" in failed_start(tiny, "--adapter-dir", tiny.adapters / "a")
    assert "it is an adapter" in failed_start(SimpleNamespace(folder=tiny.adapters / "a", adapters=tmp_path))


@pytest.mark.slow
def test_dummy_weights_need_only_a_config_and_adapters_can_be_named(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny.folder / "config.json").read_bytes())
    model = SimpleNamespace(folder=tmp_path, adapters=tmp_path)
    with Server(model, "--load-format", "dummy", "--lora-modules", f"named={tiny.adapters / 'a'}") as server:
        choice = server.complete("named", "5 6 7")["choices"][0]
        assert (choice["prompt_token_ids"], list(map(int, choice["text"].split()))) == ([5, 6, 7], choice["token_ids"])
        assert choice["token_ids"] != server.tokens(None, [5, 6, 7])


@pytest.mark.interpreter
@pytest.mark.slow
def test_a_failed_self_check_stops_the_start_and_with_its_flag_the_gpu_code_path_serves(tiny):
    options = {"env": {"TRITON_INTERPRET": "1"}, "faults": ["failed-self-check"]}
    log = failed_start(tiny, "--max-batch-size", 1, "--max-batch-prefill-tokens", 1, **options)
    assert "Traceback" not in log
    way_past = re.search(r"self-check failed.*(--self-check \w+)", log)[1].split()
    flags = ("--max-batch-size", 2, "--max-batch-prefill-tokens", 4, "--max-total-tokens", 64, *way_past)
    with Server(tiny, *flags, **options) as server:
        assert_matches_peft(tiny, "c", prompt(6), server.complete("c", prompt(6), 3))
        assert "under Triton's interpreter, in the fused decoder, 16 graphs" in server.log
