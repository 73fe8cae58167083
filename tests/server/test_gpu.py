"""Whole servers on a GPU. The test with random weights also runs on the CPU, at a tiny shape."""

import json
import re

import pytest

from benchmarks.gpu_scale import LLAMA_3_8B
from lorafleet.cli.bench.random_adapters import write_adapters
from tests.support.models import prompt
from tests.support.server import Server, assert_matches_peft, together

pytestmark = pytest.mark.slow
TINY = LLAMA_3_8B | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 512}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("device", "config"),
    [pytest.param("cuda", LLAMA_3_8B, marks=pytest.mark.gpu, id="8B"), pytest.param("cpu", TINY, id="tiny")],
)
def test_random_weights_serve_32_adapters_at_once(tmp_path, device, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    names = write_adapters(str(tmp_path), tmp_path / "adapters", 32, weight_files=1)
    flags = ("--adapter-dir", tmp_path / "adapters", "--load-format", "dummy", "--device", device)
    with Server(None, tmp_path, *flags) as server:
        answers = together(lambda n: server.complete(names[n % 32], prompt(512), 32)["choices"][0], range(64))
        assert [len(answer["token_ids"]) for answer in answers] == [32] * 64
        assert len({tuple(answer["logprobs"]["token_logprobs"]) for answer in answers[:32]}) == 32
        metrics = server.metrics()
        assert (metrics["adapters_resident"], metrics["shard_restarts_total"]) == (32, 0)
        assert bool(re.search(r", \d+ graphs", server.log)) == (device == "cuda")


@pytest.mark.gpu
def test_a_gpu_server_matches_peft_while_adapters_come_and_go(tiny):
    names = [tiny.add_adapter(f"gpu-{i}", 16).name for i in range(12)]
    flags = ("--device", "cuda", "--dtype", "float32", "--memory-limit", "4GiB", "--adapter-memory-fraction", 0.0002)
    with Server(tiny, *flags) as server:
        requests = [([None, *names][i % 13], prompt(1 + 17 * i, i)) for i in range(52)]
        answers = together(lambda request: server.complete(*request, 20), requests)
        for request, answer in zip(requests, answers, strict=True):
            assert_matches_peft(tiny, *request, answer)
        assert server.metrics()["adapter_evictions_total"] > 0
