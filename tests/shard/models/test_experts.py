"""Mixtures of experts, with LoRA on the experts and the router, against unmerged PEFT in float32."""

import pytest
import torch

from lorafleet_shard.errors import ModelError
from lorafleet_shard.warmup import self_check
from tests.support.experts import FAMILIES, make_model
from tests.support.models import TinyModel, prompt
from tests.support.stack import SLOW_BACKENDS, SLOW_TRITON, Stack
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
def test_the_self_check_passes_in_half_precision_and_finds_a_fault_in_the_experts_lora(tmp_path, backend, monkeypatch):
    model = TinyModel(tmp_path, "gpt_oss", **FAMILIES["gpt_oss"], num_hidden_layers=1)
    stack = Stack(model, backend, "float16", rows=3, context=16)
    self_check.run(stack.runner, stack.decoder)
    monkeypatch.setattr("lorafleet_shard.kernels.triton.expert_launches.TritonExperts._add_lora", lambda *_, **__: None)
    with pytest.raises(ModelError, match="the self-check failed"):
        self_check.run(stack.runner, stack.decoder)


@pytest.mark.parametrize("backend", SLOW_TRITON)
def test_a_sink_counts_once_when_a_rows_keys_are_split(tmp_path, backend):
    model = TinyModel(tmp_path, "gpt_oss", **FAMILIES["gpt_oss"], num_hidden_layers=1, layer_types=["full_attention"])
    model.base.model.layers[0].self_attn.sinks.data += 5  # or so many keys would drown it
    model.base.save_pretrained(model.folder, max_shard_size="60KB")
    Stack(model, backend, prefill_tokens=160, context=256).assert_matches_peft([(None, prompt(140), 2)])


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
def test_a_row_of_nan_is_routed_within_bounds_and_fails_alone(tmp_path, backend):
    model = TinyModel(tmp_path, "mixtral", **FAMILIES["mixtral"], num_hidden_layers=1)
    stack = Stack(model, backend)
    stack.decoder.embedding[2] = torch.nan
    sound, broken = stack.generate([(None, prompt(3), 2), (None, [2] * 5, 2)])
    assert "NaN" in broken.failure
    model.assert_matches(None, sound.prompt, sound.tokens, sound.logprobs)


def test_three_shards_give_the_hidden_states_of_one(model, tmp_path):
    assert_shards_agree(model, "experts", tmp_path)


@pytest.mark.slow  # each dtype compiles kernels of its own
def test_bfloat16_stays_far_closer_to_peft_than_the_base_does(tmp_path):
    """Every token takes all the experts, so that rounding cannot change its choice."""
    model = TinyModel(tmp_path, "mixtral", **FAMILIES["mixtral"] | {"num_experts_per_tok": 3})
    model.add_adapter("a", targets=["w1", "w2", "w3"])
    [answer] = Stack(model, "cpu", "bfloat16").generate([("a", prompt(20), 4)])
    own, base = (model.logprobs(name, answer.prompt, answer.tokens)[range(4), answer.tokens] for name in ("a", None))
    assert (torch.tensor(answer.logprobs) - own).norm() < 0.1 * (base - own).norm()
