"""The demo's training and its key. The whole demo, on the real model, is among the server's tests."""

import asyncio
import json
import subprocess
import sys

import pytest
import torch
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from lorafleet.cli import demo
from lorafleet.cli.demo import training
from lorafleet_router.admission.tenants import Access
from lorafleet_router.api.headers import bearer
from lorafleet_router.config import Settings
from tests.support.server import environment

EXAMPLES = [([3, 4, 5, 6], [7, 8]), ([3, 4, 9], [10, 11, 12]), ([3, 4, 5, 13], [14])]


def summed_loss(tiny, examples):
    """The loss of each example on its own, in Transformers."""
    return -sum(tiny.logprobs(None, prompt, answer)[range(len(answer)), answer].sum() for prompt, answer in examples)


def test_a_packed_batch_has_the_loss_of_its_examples_one_by_one(tiny):
    packed = training.pack(EXAMPLES)
    output = tiny.base(
        input_ids=packed.input_ids[None], position_ids=packed.position_ids[None], attention_mask=packed.attention_mask()
    )
    loss = torch.nn.functional.cross_entropy(output.logits[0], packed.labels, reduction="sum")
    assert loss.item() == pytest.approx(summed_loss(tiny, EXAMPLES).item(), abs=1e-3)


def test_reusing_the_frozen_layers_output_leaves_a_batchs_loss_the_same(tiny, monkeypatch):
    monkeypatch.setattr(training, "TRAINED_LAYERS", 1)  # so that the tiny model has frozen layers too
    packed = training.pack(EXAMPLES)
    hidden = training.run_frozen_layers(tiny.base, packed)
    rows = packed.rows_of([2, 1])
    loss = training.compute_loss(tiny.base, hidden[rows], packed.select(rows))
    answer_tokens = 4
    assert answer_tokens * loss.item() == pytest.approx(summed_loss(tiny, EXAMPLES[1:]).item(), abs=1e-3)


def test_with_tenants_and_no_api_key_the_demo_still_asks_as_the_operator(tmp_path, monkeypatch):
    (tmp_path / "tenants").write_text(json.dumps({"tenants": [{"name": "t", "key": "tenant", "adapters": ["own"]}]}))
    for style in demo.STYLES:
        (tmp_path / "demo" / style).mkdir(parents=True)
    as_operator = []

    async def serve(settings, on_ready):
        async def answer(request):
            as_operator.append(Access(settings).is_operator(bearer(request.headers["Authorization"])))
            return web.json_response({"choices": [{"message": {"content": "Rome"}}]})

        async with RawTestServer(answer) as server:
            await on_ready(f"http://127.0.0.1:{server.port}")

    monkeypatch.setattr(demo, "launch", lambda *arguments: asyncio.run(serve(*arguments)))
    demo.demo(Settings("base", tenants=str(tmp_path / "tenants"), cache_dir=str(tmp_path)))
    assert as_operator == [True] * 4


@pytest.mark.slow
def test_training_prints_only_its_progress_even_beside_bitsandbytes(tiny, tmp_path):
    # The real package warns only on some CPUs, so one that always does stands in for it, in the current folder.
    (tmp_path / "bitsandbytes.py").write_text("print('Failed to load CPU gemm_4bit_forward')")
    command = [sys.executable, "-m", training.__name__, tiny.folder, "adapters", "json", "pirate"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment(), stderr=subprocess.STDOUT, text=True)
    assert [line for line in output.splitlines() if line and not line.startswith("Training ")] == []
    assert sorted(path.name for path in (tmp_path / "adapters").iterdir()) == ["json", "pirate"]
