"""Mixtures of experts, with LoRA on the experts and the router, against unmerged PEFT in float32."""

import pytest

from lorafleet_shard.errors import ModelError
from lorafleet_shard.warmup import self_check
from tests.support.experts import FAMILIES, make_model
from tests.support.models import prompt
from tests.support.stack import SLOW_TRITON, Stack
from tests.support.threaded_shards import assert_shards_agree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
ADAPTERS = (None, "experts", "attention", "down")


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp(request.param), request.param)


def test_mixed_batches_with_shared_prefixes_and_chunked_prefill_match_peft(model):
    stack = Stack(model, "cpu", prefill_tokens=14)
    stack.assert_matches_peft([(ADAPTERS[i % 4], prompt(16) + prompt(1 + i % 3, seed=i + 1), 4) for i in range(12)])
    assert stack.scheduler.totals.cached_tokens > 0, "no prefix was shared"
    assert stack.runner._backend._graphs, "no step was recorded as a graph"


def test_an_expert_may_get_more_tokens_than_one_block_holds(model):
    stack = Stack(model, "cpu", prefill_tokens=400, context=256)
    stack.assert_matches_peft([(name, prompt(150 - 30 * i, i), 2) for i, name in enumerate(ADAPTERS)])


@pytest.mark.parametrize("backend", SLOW_TRITON)
def test_the_gpu_kernels_match_peft(model, backend):
    stack = Stack(model, backend, prefill_tokens=64, rows=4)
    stack.assert_matches_peft([(name, prompt(3 + 8 * i, i), 2) for i, name in enumerate(ADAPTERS)])


@pytest.mark.parametrize("backend", SLOW_TRITON)
def test_the_self_check_passes_and_finds_a_fault_in_the_experts_lora(model, backend, monkeypatch):
    stack = Stack(model, backend, rows=3, context=16)
    self_check.run(stack.runner, stack.decoder)
    monkeypatch.setattr("lorafleet_shard.kernels.triton.expert_launches.TritonExperts._add_lora", lambda *_, **__: None)
    with pytest.raises(ModelError, match="the self-check failed"):
        self_check.run(stack.runner, stack.decoder)


def test_three_shards_give_the_hidden_states_of_one(model, tmp_path):
    assert_shards_agree(model, "experts", tmp_path)
