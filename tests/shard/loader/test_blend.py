"""Blends of adapters: an exact weighted sum, and LoRAX's merge strategies."""

import pytest
import torch
from google.protobuf.json_format import MessageToJson
from peft import PeftModel
from safetensors.torch import load_file

from lorafleet_proto import BLEND_PREFIX
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.errors import AdapterError
from lorafleet_shard.loader.blend import _merge
from tests.support.models import TinyModel, prompt
from tests.support.stack import Stack

FIRST = [4.0, -1.0, 2.0, -3.0]
SECOND = [-1.0, 0.5, -6.0, -2.0]


def recipe(names, weights, strategy="sum", density=1):
    """The adapter name under which the router asks the loader for a blend."""
    return BLEND_PREFIX + MessageToJson(pb.Blend(names=names, weights=weights, strategy=strategy, density=density))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = TinyModel(tmp_path_factory.mktemp("blend"))
    model.add_three_adapters()
    model.add_adapter("other", lora_alpha=99)
    model.add_adapter("dora", use_dora=True)
    return model


def test_a_blend_is_the_weighted_sum_of_the_deltas_of_any_ranks(model):
    peft = PeftModel.from_pretrained(model._copy(None), model.adapters / "a", "a")
    for name in "bc":
        peft.load_adapter(model.adapters / name, name)
    peft.add_weighted_adapter(["a", "b", "c"], [0.5, -1.0, 2.0], "summed", combination_type="cat")
    peft.save_pretrained(model.adapters, selected_adapters=["summed"])
    [answer] = Stack(model, "cpu").generate([(recipe("abc", [0.5, -1, 2]), prompt(6), 5)])
    model.assert_matches("summed", answer.prompt, answer.tokens, answer.logprobs)


def test_loraxs_linear_merge_averages_a_and_b_apart_and_takes_the_first_alpha(model):
    other = load_file(model.adapters / "other/adapter_model.safetensors")
    model.copy_adapter("a", "merged", lambda own: {key: 0.7 * own[key] + 0.6 * other[key] for key in own})
    [answer] = Stack(model, "cpu").generate([(recipe(["a", "other"], [0.7, 0.6], "linear"), prompt(6), 5)])
    model.assert_matches("merged", answer.prompt, answer.tokens, answer.logprobs)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"strategy": "ties", "density": 1}, [4, -1, -12, -3.5]),
        ({"strategy": "ties", "density": 0.5}, [4, 0, -12, -3.5]),
        ({"strategy": "dare_ties", "density": 1, "sign_by_frequency": True}, [4, 1, 2, -3.5]),  # a tie elects plus
        ({"strategy": "dare_linear", "density": 1}, [2, 0, -10, -7]),
    ],
)
def test_signs_are_elected_before_weighting(options, expected):
    tensors = torch.tensor([[FIRST], [SECOND]])
    weights = torch.tensor([1.0, 2.0])[:, None, None]
    assert _merge(tensors, weights, pb.Blend(**options), torch.Generator()).tolist() == [expected]


def test_dare_drops_at_random_without_rescaling_and_is_the_same_every_time(model):
    dropped = _merge(
        torch.ones(1, 100, 100), torch.ones(1, 1, 1), pb.Blend(strategy="dare_linear", density=0.3), torch.Generator()
    )
    assert dropped.unique().tolist() == [0, 1]
    assert dropped.mean().item() == pytest.approx(0.3, abs=0.02)
    requests = [(recipe(["a", "other"], [1, 1], "dare_ties", 0.5), prompt(6), 5)]
    assert Stack(model, "cpu").generate(requests) == Stack(model, "cpu").generate(requests)


@pytest.mark.parametrize(
    ("name", "message"),
    [(recipe("ab", [1, 1], "linear"), "equal ranks"), (recipe(["a", "dora"], [1, 1]), "'dora' is more than LoRA")],
    ids=["ranks", "dora"],
)
def test_what_cannot_be_blended_is_refused(model, name, message):
    with pytest.raises(AdapterError, match=message):
        Stack(model, "cpu").prepare(name)
