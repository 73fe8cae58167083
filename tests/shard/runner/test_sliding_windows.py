"""Layers with a sliding window give their old blocks back, and the answers stay PEFT's."""

import pytest
import torch

from lorafleet_shard.config.cache_groups import group_layers
from lorafleet_shard.config.sizes import sizes
from lorafleet_shard.warmup import probe, self_check
from tests.support.models import VOCAB, TinyModel, prompt
from tests.support.stack import SLOW_BACKENDS, SLOW_TRITON, Stack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SLIDING = "sliding_attention"
FULL = "full_attention"
MODELS = {
    # Two sliding layers share a block that one full layer fills. The last two layers read the caches of earlier ones.
    "gemma4_text": {
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": VOCAB,
    },
    "mistral": {},  # every layer slides
    "cohere2": {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]},  # it runs in its Transformers class
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}
    for family, config in MODELS.items():
        made[family] = TinyModel(tmp_path_factory.mktemp(family), family, sliding_window=20, **config)
        made[family].add_adapter("a", targets=["q_proj", "v_proj", "down_proj"], strength=0.2)
    return made


@pytest.mark.parametrize("family", MODELS)
def test_sequences_longer_than_the_cache_match_peft_through_preemption(models, family):
    stack = Stack(models[family], "cpu", blocks=8, context=160, prefill_tokens=16)
    stack.assert_matches_peft([("a", prompt(150), 10), (None, prompt(131, 1), 20)])
    stack.assert_matches_peft([("a", prompt(8 + seed, seed), 50) for seed in range(4)])
    assert stack.scheduler.totals.preemptions


@pytest.mark.parametrize("family", MODELS)
def test_a_prefix_is_reused_from_wherever_the_next_prompt_leaves_it(models, family):
    stack = Stack(models[family], "cpu", prefill_tokens=16)
    stack.assert_matches_peft([("a", prompt(120), 3)])
    stack.assert_matches_peft([("a", prompt(120), 3), ("a", prompt(50) + prompt(70, 1), 3)])
    assert stack.scheduler.totals.cached_tokens == 112 + 48


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
def test_nothing_is_read_from_a_block_that_the_window_has_left(tmp_path, backend):
    """Such a block may belong to a sequence whose keys and values are NaN."""
    model = TinyModel(tmp_path, "mistral", sliding_window=20, num_hidden_layers=1)
    stack = Stack(model, backend, prefill_tokens=48)
    stack.generate([(None, prompt(49), 1)])
    [cache] = stack.runner.workspace.kv_caches
    first_block = stack.steps[0].new_blocks[2]
    for block in (0, first_block):
        cache[:, 16 * block : 16 * (block + 1)] = torch.nan
    stack.assert_matches_peft([(None, prompt(49), 2)])
    assert stack.scheduler.totals.cached_tokens == 48


@pytest.mark.parametrize("backend", SLOW_TRITON)
def test_the_gpu_kernels_use_each_groups_own_table(models, backend):
    stack = Stack(models["gemma4_text"], backend, rows=2, blocks=4, context=64, prefill_tokens=16)
    stack.assert_matches_peft([("a", prompt(60), 2)])
    stack = Stack(models["gemma4_text"], backend, rows=2, blocks=2, context=16, prefill_tokens=2)
    self_check.run(stack.runner, stack.decoder)


def test_the_pool_is_as_large_as_planned_and_warms_up(models):
    stack = Stack(models["gemma4_text"], "cpu")
    model_config = stack.decoder.config
    assert group_layers(model_config) == [(0, [3]), (20, [0, 1]), (20, [2])]
    planned = sizes(model_config, "float32", "cpu", triton=False).grouped_block
    padding_block = planned // 3
    assert stack.runner.workspace.cache_bytes == stack.capacity.blocks * planned + padding_block
    probe.warm_up(stack.runner)


def test_a_window_that_a_transformers_class_ignores_frees_nothing(tmp_path):
    stack = Stack(TinyModel(tmp_path, "olmo2", sliding_window=8), "cpu")
    assert not stack.capacity.windows
    stack.assert_matches_peft([(None, prompt(60), 3)])
