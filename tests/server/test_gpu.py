import json
import re

import pytest
import torch
from safetensors.torch import save_file

from lorafleet_shard.models.description import PROJECTIONS
from lorafleet_shard.models.families import llama
from tests.support.models import prompt
from tests.support.server import Server, assert_matches_peft, together

LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
TINY = LLAMA_3_8B | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 512}


def write_adapters(folder, model, count):
    """One set of random tensors at `count` different strengths."""
    tensors = {}
    for layer in range(model.layers):
        for name, (inputs, outputs) in zip(PROJECTIONS, model.shapes, strict=True):
            key = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{key}.lora_A.weight"] = (torch.randn(16, inputs) / inputs**0.5).bfloat16()
            tensors[f"{key}.lora_B.weight"] = (torch.randn(outputs, 16) / 16).bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "weights")
    for number in range(count):
        (folder / str(number)).mkdir()
        (folder / f"{number}/adapter_model.safetensors").symlink_to(folder / "weights")
        (folder / f"{number}/adapter_config.json").write_text(json.dumps({"r": 16, "lora_alpha": 16 + number}))


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("device", "config"),
    [pytest.param("cuda", LLAMA_3_8B, marks=pytest.mark.gpu, id="8B"), pytest.param("cpu", TINY, id="tiny")],
)
def test_random_weights_serve_32_adapters_at_once(tmp_path, device, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    write_adapters(tmp_path / "adapters", llama(config), 32)
    flags = ("--adapter-dir", tmp_path / "adapters", "--load-format", "dummy", "--device", device)
    with Server(None, tmp_path, *flags) as server:
        answers = together(lambda n: server.complete(str(n % 32), prompt(512), 32)["choices"][0], range(64))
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
        for request, answer in zip(requests, together(lambda r: server.complete(*r, 20), requests), strict=True):
            assert_matches_peft(tiny, *request, answer)
        assert server.metrics()["adapter_evictions_total"] > 0
