"""Every layout in which trainers save LoRA on experts gives the answers of the same adapter as PEFT saves it today."""

import re

import pytest
import torch
from google.protobuf.json_format import MessageToJson

from lorafleet.cli.bench.random_adapters import write_adapters
from lorafleet_proto import BLEND_PREFIX
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.lora_layout import choose_lora_layout
from lorafleet_shard.errors import AdapterError
from tests.support.experts import FAMILIES, STACKS
from tests.support.models import TinyModel, prompt
from tests.support.stack import Stack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RANK = 4
GATE_UP_KEY = ".base_layer.lora_A.weight"
EXPERTS = 3


def served(tmp_path_factory, family):
    """Its adapter "today" has both stacks at one rank. gpt-oss's down_proj is square."""
    config = FAMILIES[family] | {"num_local_experts": EXPERTS}
    model = TinyModel(tmp_path_factory.mktemp(family), family, **config)
    model.add_adapter("today", RANK, ["q_proj"], target_parameters=STACKS)
    model.add_adapter("down", RANK, [], target_parameters=STACKS[1:])
    return Stack(model, "cpu", pages=4096)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return served(tmp_path_factory, "mixtral")


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return served(tmp_path_factory, "gpt_oss")


def assert_answers_as(stack, name, original):
    [answer] = stack.generate([(name, prompt(9), 3)])
    stack.model.assert_matches(original, answer.prompt, answer.tokens, answer.logprobs)


def repacked(change):
    """For `copy_adapter`. `change` maps a stack's key, A (experts, rank, in) and B (experts, out, rank) to tensors."""

    def convert(tensors):
        result = {key: value for key, value in tensors.items() if ".experts." not in key}
        for key, lora_a in tensors.items():
            if ".experts." in key and "lora_A" in key:
                lora_b = tensors[key.replace("lora_A", "lora_B")]
                by_expert = torch.stack([lora_b[:, expert::EXPERTS] for expert in range(EXPERTS)])
                result |= change(key, lora_a.view(EXPERTS, RANK, -1), by_expert)
        return {key: value.contiguous() for key, value in result.items()}

    return convert


def pair(key, lora_a, lora_b):
    return {key: lora_a, key.replace("lora_A", "lora_B"): lora_b}


def swap_sides(key, lora_a, lora_b):
    return pair(key, lora_b.mT.flatten(0, 1), lora_a.permute(2, 1, 0).flatten(1))


def group_by_expert(key, lora_a, lora_b):
    return pair(key, lora_a.flatten(0, 1), torch.cat(list(lora_b), 1))


def with_expert_axis(key, lora_a, lora_b):
    return pair(key, lora_a.flatten(0, 1), lora_b.transpose(0, 1))


def as_tinker(key, lora_a, lora_b, interleaved=False):
    module = key[: key.index(".experts.")] + ".experts"
    if not key.endswith(GATE_UP_KEY):
        return pair(f"{module}.w2.lora_A.weight", lora_a, lora_b)
    gate, up = (lora_b[:, ::2], lora_b[:, 1::2]) if interleaved else lora_b.chunk(2, 1)
    return pair(f"{module}.w1.lora_A.weight", lora_a, gate) | pair(f"{module}.w3.lora_A.weight", lora_a, up)


def as_modules(key, lora_a, lora_b):
    return {
        name.replace("mlp.experts.", f"block_sparse_moe.experts.{expert}."): tensor[expert]
        for name, tensor in as_tinker(key, lora_a, lora_b).items()
        for expert in range(EXPERTS)
    }


def as_unsloth_modules(key, lora_a, lora_b):
    module = key[: key.index(".experts.")] + (".experts.gate_up_projs" if GATE_UP_KEY in key else ".experts.down_projs")
    pairs = [pair(f"{module}.{expert}.lora_A.weight", lora_a[expert], lora_b[expert]) for expert in range(EXPERTS)]
    return {name: tensor for own in pairs for name, tensor in own.items()}


MODULES = {"target_parameters": None, "target_modules": ["q_proj", "w1", "w2", "w3"]}
ALL_LINEAR = {"target_parameters": None, "target_modules": "all-linear"}


@pytest.mark.parametrize(
    ("change", "config"),
    [
        (swap_sides, {"peft_version": "0.18.1"}),
        (group_by_expert, {"lora_B_layout": "grouped_by_expert", "unsloth_fused_expert_lora": True}),
        (with_expert_axis, {"lora_B_layout": "grouped_by_expert"}),
        (as_tinker, ALL_LINEAR),
        (as_modules, MODULES),
    ],
)
def test_another_layout_answers_as_todays(mixtral, change, config):
    mixtral.model.copy_adapter("today", change.__name__, repacked(change), **config)
    assert_answers_as(mixtral, change.__name__, "today")


def group_down_by_expert(key, lora_a, lora_b):
    if key.endswith(GATE_UP_KEY):
        return pair(key, lora_a.flatten(0, 1), lora_b.permute(1, 2, 0).flatten(1))
    return group_by_expert(key, lora_a, lora_b)


def unsloths_note(**layouts):
    parameters = {stack: {"lora_B_layout": layout} for stack, layout in layouts.items()}
    return {"unsloth_fused_expert_lora": {"parameters": parameters}}


BY_UNSLOTH = {"unsloth_fixed": True}
DOWN_GROUPED = unsloths_note(gate_up_proj="rank_major", down_proj="grouped_by_expert")


@pytest.mark.parametrize(
    ("change", "config", "is_inferred"),
    [
        (group_by_expert, {"auto_mapping": BY_UNSLOTH}, True),
        (None, {"auto_mapping": BY_UNSLOTH, "lora_B_layout": "rank_major"}, False),
        (None, {"auto_mapping": BY_UNSLOTH | {"lora_B_layout": "rank_major"}}, False),
        (group_down_by_expert, {"auto_mapping": BY_UNSLOTH} | DOWN_GROUPED, False),
        (group_down_by_expert, {"auto_mapping": BY_UNSLOTH | DOWN_GROUPED}, False),
        (as_modules, {"auto_mapping": BY_UNSLOTH} | MODULES, False),
        (None, {"auto_mapping": "of another form"}, False),
    ],
)
def test_unsloths_notes_tell_the_order_of_bs_columns(mixtral, tmp_path, change, config, is_inferred):
    mixtral.model.copy_adapter("today", tmp_path.name, change and repacked(change), **config)
    assert_answers_as(mixtral, tmp_path.name, "today")
    reply = mixtral.loader.prepare(pb.PrepareRequest(name=tmp_path.name, max_pages=4096))
    assert reply.inferred_expert_layout == is_inferred


def test_gpt_oss_in_tinkers_and_unsloths_names_answers_as_todays(gpt_oss):
    def tinker(tensors):
        converted = repacked(lambda *stack: as_tinker(*stack, interleaved=True))(tensors)
        return {key.replace("self_attn", "attn"): value for key, value in converted.items()}

    gpt_oss.model.copy_adapter("today", "tinker", tinker, **ALL_LINEAR)
    gpt_oss.model.copy_adapter("today", "unsloth", repacked(as_unsloth_modules), **ALL_LINEAR)
    assert_answers_as(gpt_oss, "tinker", "today")
    assert_answers_as(gpt_oss, "unsloth", "today")


@pytest.mark.parametrize(
    ("version", "is_swapped"), [(None, False), ("0.18.1", False), ("0.19.0", True), ("0.19.1", False)]
)
def test_pefts_version_tells_the_sides_of_a_square_matrix(gpt_oss, version, is_swapped):
    gpt_oss.model.copy_adapter(
        "down", f"v{version}", repacked(swap_sides) if is_swapped else None, peft_version=version
    )
    assert_answers_as(gpt_oss, f"v{version}", "down")


def test_tinkers_shared_matrix_serves_every_expert(mixtral):
    def repeat_first_a(key, lora_a, lora_b):
        return pair(key, lora_a[0].repeat(EXPERTS, 1), lora_b.permute(1, 2, 0).flatten(1))

    model = mixtral.model
    model.copy_adapter("today", "repeated", repacked(repeat_first_a))
    model.copy_adapter("today", "shared", repacked(lambda key, a, b: as_tinker(key, a[:1], b)), **ALL_LINEAR)
    assert_answers_as(mixtral, "shared", "repeated")


def test_modules_may_have_their_own_ranks_and_scalings_or_be_left_out(mixtral):
    def weaken(key, lora_a, lora_b):
        """Expert 0 loses all, expert 1 half of its ranks, and expert 2 gets twice its delta."""
        factors = torch.tensor([[0, 0, 0, 0], [1, 1, 0, 0], [2, 2, 2, 2]])[:, None]
        return pair(key, lora_a.flatten(0, 1), (lora_b * factors).permute(1, 2, 0).flatten(1))

    def uneven(*stack):
        tensors = {key: value for key, value in as_modules(*stack).items() if "experts.0." not in key}
        for key in filter(re.compile(r"experts\.1\.").search, list(tensors)):
            tensors[key] = tensors[key][:2] if "lora_A" in key else tensors[key][:, :2]
        return tensors

    patterns = {"rank_pattern": {r"1\.w\d": 2}, "alpha_pattern": {r"1\.w\d": 4, r"2\.w\d": 16}}
    mixtral.model.copy_adapter("today", "weakened", repacked(weaken))
    mixtral.model.copy_adapter("today", "uneven", repacked(uneven), **MODULES, **patterns)
    assert_answers_as(mixtral, "uneven", "weakened")


def test_the_benchmarks_random_adapters_are_in_pefts_layout(gpt_oss):
    model = gpt_oss.model
    [name] = write_adapters(str(model.folder), model.adapters, count=1, rank=RANK, experts=True)
    assert_answers_as(gpt_oss, name, name)
    assert gpt_oss.prepare(name).pages > gpt_oss.prepare("today").pages


def test_the_order_of_bs_columns_is_a_part_of_the_digest(mixtral):
    mixtral.model.copy_adapter("today", "named", lora_B_layout="grouped_by_expert")
    assert mixtral.prepare("named").digest != mixtral.prepare("today").digest


def test_experts_take_room_only_in_adapters_that_have_them_and_a_shared_a_is_stored_once(mixtral):
    mixtral.model.add_adapter("attention", RANK, ["q_proj"])
    mixtral.model.copy_adapter("today", "separate", repacked(as_modules), **MODULES)
    pages = {name: mixtral.prepare(name).pages for name in ("attention", "today", "separate")}
    config = mixtral.decoder.config
    planned = choose_lora_layout(config, triton=False).expert_pages(config, RANK)
    assert pages["attention"] < pages["today"] < pages["separate"]
    assert abs(pages["separate"] - pages["attention"] - planned) <= 1


def test_a_blend_sums_the_experts_deltas_and_a_merge_is_refused(mixtral):
    def blend(strategy):
        recipe = pb.Blend(names=["today", "grouped"], weights=[1.5, -0.5], strategy=strategy, density=1)
        return BLEND_PREFIX + MessageToJson(recipe)

    mixtral.model.copy_adapter("today", "grouped", repacked(group_by_expert), lora_B_layout="grouped_by_expert")
    assert_answers_as(mixtral, blend("sum"), "today")
    with pytest.raises(AdapterError, match="cannot merge LoRA on experts"):
        mixtral.prepare(blend("linear"))


@pytest.mark.parametrize(
    ("change", "config", "reason"),
    [
        (None, {"target_parameters": STACKS[:1]}, "do not belong together"),
        (None, {"r": 5, "rank_pattern": {"q_proj": RANK}}, "gate_up_proj with rank 5"),
        (None, {"lora_B_layout": "other"}, "lora_B_layout"),
        (None, unsloths_note(down_proj="mixed"), "gives down_proj the lora_B_layout 'mixed'"),
        (as_modules, {"target_parameters": None}, "do not belong together"),
        (lambda *stack: {k.replace("ts.2.", "ts.3."): v for k, v in as_modules(*stack).items()}, MODULES, "experts.3"),
        (lambda *stack: as_modules(*stack) | as_tinker(*stack), MODULES, "two sets of tensors"),
        (lambda key, a, b: as_modules(key, a, b * torch.nan), MODULES, r"experts\.\w+ hold NaN"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(mixtral, tmp_path, change, config, reason):
    mixtral.model.copy_adapter("today", tmp_path.name, change and repacked(change), **config)
    with pytest.raises(AdapterError, match=reason):
        mixtral.prepare(tmp_path.name)
