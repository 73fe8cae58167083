"""`lorafleet bench`: the requests that it sends, and how it counts and times the answers."""

import asyncio
import contextlib
import json
import re
import resource
import subprocess
from collections import Counter
from itertools import pairwise
from statistics import mean, pstdev

import pytest
import torch
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lorafleet import cli
from lorafleet.cli.bench import report
from lorafleet.cli.bench.client import RequestResult, Target, Usage
from lorafleet.cli.bench.command import warm_up
from lorafleet.cli.bench.random_adapters import write_adapters
from lorafleet.cli.bench.workload import Workload
from lorafleet_router.errors import StartError
from tests.support.server import LORAFLEET, environment, free_port

SMALL = ("--prompt-tokens", 20, "--output-tokens", 5, "--vocab", 200, "--requests", 12, "--concurrency", 4)
TALK = {"conversations": [{"from": "human", "value": "Héllo there"}, {"from": "gpt", "value": "x" * 21}]}


def bench(*flags):
    command = [str(part) for part in (*LORAFLEET, "bench", *flags)]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, check=False)


def bodies(workload, models):
    return [json.loads(request.body) for request in workload.make_requests(models)]


def text(piece, finish=None):
    return {"choices": [{"text": piece, "finish_reason": finish}]}


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


@contextlib.asynccontextmanager
async def serving(route, handler):
    """Yields the URL of a server that has only this route."""
    app = web.Application()
    app.router.add_post(route, handler)
    async with LocalServer(app) as local:
        yield str(local.make_url(""))


def test_a_sweep_reports_what_the_server_counted(server, tmp_path):
    before = server.metrics()["generated_tokens_total"]
    files = ("--json", tmp_path / "runs.json", "--plot", tmp_path / "runs.svg")
    traffic = ("--adapters", 0, 2, "--names", "a", "b", "--warmup", 3, "--temperature", 0.7, "--top-p", 0.9)
    run = bench("--url", f"{server.url}/v1/", *traffic, *SMALL, *files)
    assert run.returncode == 0, run.stderr
    workload = json.loads((tmp_path / "runs.json").read_text())["workload"]
    assert (workload["temperature"], workload["top_p"]) == (0.7, 0.9)
    runs = json.loads((tmp_path / "runs.json").read_text())["runs"]
    counts = [(r["adapters"], r["requests"], r["prompt_tokens"], r["output_tokens"], r["failures"]) for r in runs]
    assert counts == [(0, 12, 240, 60, {}), (2, 12, 240, 60, {})]
    assert server.metrics()["generated_tokens_total"] - before == 2 * (60 + 3)
    for figures in runs:
        assert f"{figures['output_tokens_per_second']:,.1f}" in run.stdout
        assert f">{figures['output_tokens_per_second']:,.0f}<" in (tmp_path / "runs.svg").read_text()


def test_requests_are_greedy_unless_a_temperature_is_set():
    [greedy] = bodies(Workload(1, 1), ["a"])
    [sampled] = bodies(Workload(1, 1, temperature=0.7, top_p=0.9), ["a"])
    assert greedy["temperature"] == 0
    assert "top_p" not in greedy
    assert (sampled["temperature"], sampled["top_p"]) == (0.7, 0.9)


def test_a_dataset_runs_as_chats_and_a_missing_adapter_is_counted(server, tmp_path):
    (tmp_path / "talks.json").write_text(json.dumps([TALK, {"conversations": []}]))
    flags = ("--dataset", tmp_path / "talks.json", "--chat", "--requests", 6, "--rate", 200, "--choice", "turns")
    run = bench("--url", server.url, "--names", "a", "absent", *flags, "--json", tmp_path / "runs.json")
    [figures] = json.loads((tmp_path / "runs.json").read_text())["runs"]
    assert (figures["output_tokens"], figures["failures"]["HTTP 404"]["count"]) == (3 * 6, 3)
    assert "3 failed: HTTP 404" in run.stdout
    assert "'absent' does not exist" in run.stdout
    assert "Left out 1 " in run.stderr
    assert "1 of 2 warm-up requests failed, such as HTTP 404" in run.stderr


def test_a_second_run_of_a_dataset_is_not_answered_from_the_prefix_cache(server):
    workload = Workload(1, 1, samples=[("Tell me a long story. " * 3, 1)])
    for _ in range(2):
        [result] = asyncio.run(Target(server.url).send(workload.make_requests(["base"]), 1))
        assert result.usage.prompt_tokens > 16
        assert result.usage.prompt_tokens_details.cached_tokens == 0


def test_a_server_that_takes_only_chats_is_warmed_up_too():
    seen = []

    async def answer(request):
        seen.append((await request.json())["model"])
        return web.Response(text=f"data: {json.dumps(delta('length', content='a'))}\n\n")

    async def run():
        async with serving("/v1/chat/completions", answer) as url:
            await warm_up(Target(url), Workload(9, 1, samples=[("Hi", 9)], chat=True), "ab", 2)

    asyncio.run(run())
    assert seen == ["a", "b"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--adapters", 9999), "--adapters is 9,999, but"),
        (("--names", "absent"), "every request of a run failed"),
        (("--chat",), "--chat needs --dataset"),
        (("--zipf-exponent", 2), "needs --choice zipf"),
        (("--top-p", 0.9), "--top-p needs a --temperature above 0"),
        (("--dataset", "talks.json"), "--prompt-tokens and --vocab are for random prompts"),
        (("--plot", "runs.txt"), "must end in .svg"),
        (("--json", "/absent/runs.json"), "a folder that exists"),
        (("--url", "127.0.0.1:{closed}"), "is the server running there"),
    ],
)
def test_a_mistake_is_named(server, flags, message):
    line = [str(flag).format(closed=free_port()) for flag in ("bench", "--url", server.url, *SMALL, *flags)]
    _, settings, arguments = cli.parse(line, {})
    with pytest.raises(StartError, match=re.escape(message)):
        arguments.run(settings, arguments)


@pytest.mark.parametrize(
    ("flags", "message"), [(("--rate", "nan"), "expected a number above 0"), (("--chat",), "--chat needs --dataset")]
)
def test_a_mistake_ends_the_command_with_no_traceback(server, flags, message):
    run = bench("--url", server.url, *SMALL, *flags)
    assert run.returncode != 0
    assert message in run.stderr
    assert "Traceback" not in run.stderr


def test_every_way_to_fail_is_counted_by_its_cause():
    token = b'data: {"choices": [{"text": "x"}]}\r\n\r\n'
    end = b'data:{"choices": [{"finish_reason": "length"}]}\n\n'
    role = b': ping\n\ndata: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'
    streams = {
        "good": [role, token[:9], token[9:], token, end, b"data: [DONE]\n\n"],
        "early": [token],
        "error": [token, b'data: {"error": {"message": "shard lost"}}\n\n'],
        "garbage": [b"data: <html>\n\n"],
        "broken": [token],
        "silent": [token],
        "aborted": [token, end.replace(b"length", b"abort")],
        "unfinished": [token.replace(b"}]", b', "finish_reason": ""}]')],
    }

    async def answer(request):
        model = (await request.json())["model"]
        if model == "busy":
            return web.Response(status=429, text="slow down")
        if model != "dropped":
            response = web.StreamResponse()
            await response.prepare(request)
            for data in streams[model]:
                await response.write(data)
        if model in ("broken", "dropped"):
            request.transport.close()
        if model in ("broken", "dropped", "silent"):
            await asyncio.Future()
        return response

    async def run():
        async with serving("/v1/completions", answer) as url:
            requests = Workload(20, 20, prompt_tokens=2).make_requests([*streams, "busy", "dropped"])
            return await Target(url, timeout=2).send(requests, 20)

    figures = report.summarize(asyncio.run(run()), 0)
    causes = {"cut off": 6, "error in stream": 4, "bad chunk": 2, "timeout": 2, "HTTP 429": 2, "connection": 2}
    assert {cause: failures.count for cause, failures in figures.failures.items()} == causes
    assert (figures.requests, figures.output_tokens) == (20, 4)
    assert figures.failures["error in stream"].example == "shard lost"


USAGE = {"usage": {"prompt_tokens": None, "completion_tokens": 2}}


@pytest.mark.parametrize(
    ("chunks", "note"),
    [
        ([text("a"), text("", "length"), USAGE], None),  # the last token has no text
        ([text("a"), text("b"), text("", "length"), USAGE], None),
        ([text("a", ""), text("", ""), text("", "length") | USAGE], None),
        ([delta(role="assistant"), delta(content="a"), delta("length", content="b"), delta() | USAGE], None),
        ([*[delta(role="assistant", content="", reasoning="a")] * 2, delta("length"), USAGE], None),
        ([text("a"), text("b", "stop"), USAGE], "1 answers ended early"),
        ([text("a"), text("b"), text("", "length")], "1 answers had no usage"),
    ],
)
def test_two_tokens_have_two_times_however_a_server_frames_them(chunks, note):
    async def answer(_):
        return web.Response(text="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))

    async def run():
        async with serving("/v1/completions", answer) as url:
            return await Target(url).send(Workload(1, 1).make_requests(["a"]), 1)

    [result] = asyncio.run(run())
    assert (result.cause, result.tokens, len(result.chunks)) == (None, 2, 2)
    notes = report.table([report.summarize([result], 0)]).splitlines()[3:]
    assert [note in line for line in notes] == ([True] if note else [])


def test_a_key_that_cannot_be_sent_fails_the_request_and_not_the_run(server):
    [result] = asyncio.run(Target(server.url, key="two\nlines").send(Workload(1, 1).make_requests(["base"]), 1))
    assert result.cause == "connection"


def test_figures_follow_from_the_arrival_times():
    results = [
        # The last chunk of the first holds three tokens.
        RequestResult(began=10, ended=10.5, chunks=[10.1, 10.2, 10.5], usage=Usage(7, completion_tokens=5)),
        RequestResult(began=11, ended=11.3, chunks=[11.3], usage=Usage(7, completion_tokens=1)),
        RequestResult(began=10, ended=12, chunks=[10.001], cause="timeout"),
    ]
    figures = report.summarize(results, 1)
    assert (figures.output_tokens_per_second, figures.requests_per_second, figures.failed) == (3, 1, 1)
    assert (figures.first_token_ms.p50, figures.first_token_ms.p99) == pytest.approx((200, 298))
    assert (figures.per_token_ms.p50, figures.gap_ms.p50) == pytest.approx((100, 200))


def test_a_wait_for_a_turn_counts_from_when_the_request_was_due(server):
    requests = Workload(4, 1, prompt_tokens=4, output_tokens=4, vocab=200, rate=1e6).make_requests(["base"])
    results = asyncio.run(Target(server.url).send(requests, 1))
    assert all(later.began < earlier.ended < later.chunks[0] for earlier, later in pairwise(results))


def test_arrivals_and_choices_follow_their_laws_and_the_seed_but_prompts_are_fresh():
    zipf = Workload(6000, 1, prompt_tokens=4, rate=50, choice="zipf")
    gaps = [later.due - earlier.due for earlier, later in pairwise(zipf.make_requests(["a"]))]
    assert (mean(gaps), pstdev(gaps)) == pytest.approx((0.02, 0.02), rel=0.06)
    first, second = (bodies(zipf, "abc") for _ in range(2))
    assert Counter(b["model"] for b in first) == pytest.approx({"a": 3273, "b": 1636, "c": 1091}, rel=0.06)
    assert [b["model"] for b in first] == [b["model"] for b in second]
    assert first[0]["prompt"] != second[0]["prompt"]
    uniform = Counter(b["model"] for b in bodies(Workload(6000, 1, prompt_tokens=1, choice="uniform"), "abc"))
    assert uniform == pytest.approx(dict.fromkeys("abc", 2000), rel=0.06)


def test_random_adapters_load_in_peft_and_all_differ(tiny, tmp_path):
    names = write_adapters(str(tiny.folder), tmp_path, 4, rank=3, weight_files=2)
    linked = [(tmp_path / name / "adapter_model.safetensors").is_symlink() for name in names]
    assert linked == [False, False, True, True]
    assert len({file.stat().st_mode for file in tmp_path.glob("*/*")}) == 1
    ids = torch.arange(5, 15)[None]
    logits = set()
    for name in names:
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny.folder), tmp_path / name)
        logits.add(model(ids).logits.sum().item())
    assert len(logits) == 4
    with pytest.raises(StartError, match="exists already"):
        write_adapters(str(tiny.folder), tmp_path, 1)


def test_no_room_for_random_adapters_is_named(tiny, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(StartError, match=r"cannot write to .*too large"):
            write_adapters(str(tiny.folder), tmp_path, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
