"""What PEFT trains beyond plain LoRA, in one batch with plain adapters and base requests, against unmerged PEFT."""

import copy
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lorafleet_shard.errors import AdapterError
from tests.support.models import ALL, VOCAB, TinyModel, prompt
from tests.support.stack import BACKENDS, SLOW_TRITON, TRITON, Stack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
TABLE_MODULES = ["embed_tokens", "lm_head"]
NORMS = ["norm", "input_layernorm", "post_attention_layernorm", "q_norm", "k_norm"]
COMBINATIONS = 40
INVOCATION = [7, 8]
VARIANTS = {
    "dora": {"use_dora": True},
    "lora bias": {"lora_bias": True},
    "all biases": {"bias": "all", "targets": ["q_proj"]},
    "own biases with dora": {"bias": "lora_only", "use_dora": True, "targets": ["k_proj", "o_proj"]},
    "embedding": {"targets": ["embed_tokens"]},
    "head": {"targets": ["lm_head"], "lora_bias": True},
    "embedding and head with dora": {"targets": [*TABLE_MODULES, "v_proj"], "use_dora": True, "tables": True},
    "tied lora": {"targets": ["embed_tokens"], "ensure_weight_tying": True},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved, tied and resized": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True, "vocab": VOCAB + 3},
    "tied lora with a pattern": {"targets": TABLE_MODULES, "ensure_weight_tying": True, "rank_pattern": {"lm_head": 5}},
    "saved norms": {"modules_to_save": NORMS},
    "trained tokens": {"trainable_token_indices": [9, 5]},
    "trained tokens by module": {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [5]}},
    "added tokens": {"vocab": VOCAB + 3, "modules_to_save": TABLE_MODULES},
    "added and trained": {"vocab": VOCAB + 3, "trainable_token_indices": [VOCAB, VOCAB + 2]},
    "fewer tokens": {"vocab": VOCAB - 100, "targets": ["q_proj", "lm_head"]},
    "activated": {"alora_invocation_tokens": INVOCATION},
}


def make_model(folder, tied, **shape):
    model = TinyModel(folder, "qwen3", head_dim=8, attention_bias=True, tie_word_embeddings=tied, **shape)
    model.add_adapter("plain")
    return model


def request(name, config, new=4):
    """Its prompt has the tokens that the variants care about."""
    vocab = config.get("vocab") or VOCAB
    return name, [*INVOCATION, 5, vocab - 1, *INVOCATION, 9], new


@pytest.mark.parametrize("tied", [pytest.param(False, marks=pytest.mark.slow), True], ids=["untied", "tied"])
def test_every_variant_matches_peft_in_one_batch(tmp_path, tied):
    model = make_model(tmp_path, tied)
    for name, config in VARIANTS.items():
        model.add_adapter(name, **config)
    requests = [request(name, config) for name, config in VARIANTS.items()] + [request(None, {}), request("plain", {})]
    stack = Stack(model, "cpu", rows=32, slots=32, prefill_tokens=200, pages=4096)
    stack.assert_matches_peft(requests)
    assert max(len(step.rows) for step in stack.steps) > 16


@pytest.mark.parametrize("backend", SLOW_TRITON)
def test_variants_match_peft_through_graphs_and_large_steps(tmp_path, backend, monkeypatch):
    monkeypatch.setattr("lorafleet_shard.kernels.triton.backend.GRAPH_SIZES", (1, 2, 4))
    model = make_model(tmp_path, tied=True)
    everything = {
        "use_dora": True,
        "bias": "all",
        "modules_to_save": NORMS,
        "targets": ALL + TABLE_MODULES,
        "vocab": VOCAB + 3,
    }
    configs = {"everything": everything, "activated": VARIANTS["activated"] | {"lora_bias": True}}
    for name, config in configs.items():
        model.add_adapter(name, **config)
    requests = [request(name, config, 3) for name, config in (configs | {None: {}, "plain": {}}).items()]
    Stack(model, backend).assert_matches_peft(requests)


@pytest.mark.parametrize("backend", TRITON)
def test_variants_on_the_embedding_and_head_match_peft_in_one_batch_of_the_triton_kernels(tmp_path, backend):
    model = make_model(tmp_path, tied=False, num_hidden_layers=1)
    names = ["embedding", "head", "embedding and head with dora", "added tokens", "added and trained", "fewer tokens"]
    for name in names:
        model.add_adapter(name, **{"targets": ["q_proj"]} | VARIANTS[name])
    requests = [request(name, VARIANTS[name], 1) for name in names] + [request(None, {}, 1)]
    Stack(model, backend, prefill_tokens=50).assert_matches_peft(requests)


def random_config(rng):
    """Options for `add_adapter`. PEFT does not allow every combination of them."""

    def some(items, least=0):
        return rng.sample(items, rng.randint(least, len(items)))

    config = {"rank": rng.choice([1, 3, 8, 17]), "targets": some(ALL, 1), "lora_alpha": rng.choice([1, 4, 7.5])}
    treatments = {name: rng.choice(["alone", "alone", "lora", "saved", "rows"]) for name in TABLE_MODULES}
    config["targets"] += [name for name in TABLE_MODULES if treatments[name] == "lora"]
    config["modules_to_save"] = [name for name in TABLE_MODULES if treatments[name] == "saved"]
    norms = some(NORMS)
    if rng.random() < 0.3:
        config["modules_to_save"] += norms
    options = {
        "use_rslora": True,
        rng.choice(["use_dora", "lora_bias"]): True,
        "bias": rng.choice(["all", "lora_only"]),
        "rank_pattern": {rng.choice(config["targets"]): 5, r"layers\.1\..*": 2},
        "alpha_pattern": {rng.choice(config["targets"]): 3},
        "exclude_modules": ["layers.0.mlp.up_proj"],
        "ensure_weight_tying": True,
        "vocab": VOCAB + rng.choice([-7, 3]),
        "tables": True,
    }
    config |= {name: value for name, value in options.items() if rng.random() < 0.3}
    if rows := {name: [5, 9] for name in TABLE_MODULES if treatments[name] == "rows"}:
        config["trainable_token_indices"] = [5, 9] if rows.keys() == {"embed_tokens"} and rng.random() < 0.5 else rows
    return config


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_random_combinations_match_peft(tmp_path, tied):
    model = make_model(tmp_path, tied)
    rng = random.Random(tied)
    requests = []
    stack = Stack(model, "cpu", pages=4096)
    while len(requests) < COMBINATIONS:
        config = random_config(rng)
        name = " ".join(f"{key}={value}" for key, value in config.items()).replace("\\", "")
        name = "/".join(name[i : i + 200].strip(".") for i in range(0, len(name), 200))  # so that a failure shows it
        try:
            model.add_adapter(name, **config)
            first = model.logprobs(*request(name, config)[:2], [1])
        except (ValueError, TypeError, RuntimeError, AttributeError):  # PEFT does not allow this combination
            continue
        model.forget(name)
        if torch.equal(first, model.logprobs(*request(name, config)[:2], [1])):
            requests.append(request(name, config))
        else:  # PEFT saved no rows for the added tokens, and makes up new ones at each load
            with pytest.raises(AdapterError, match="no rows for them"):
                stack.prepare(name)
    stack.assert_matches_peft(requests)


@pytest.mark.parametrize("backend", BACKENDS)
def test_added_tokens_neither_reach_nor_leave_another_adapters_row(tmp_path, backend):
    model = make_model(tmp_path, tied=False, num_hidden_layers=1)
    model.add_adapter("more", vocab=2 * VOCAB, targets=["q_proj"])
    model.add_adapter("fewer", vocab=20, targets=["q_proj"])
    stack = Stack(model, backend)
    sampling = {"temperature": 1000, "seed": 1}
    more, fewer, base, stranger = stack.generate(
        [("more", [5], 6), ("fewer", [5], 6), (None, [5], 6), ("plain", [VOCAB], 1)], **sampling
    )
    assert max(fewer.tokens) < 20 < max(base.tokens) < VOCAB <= max(more.tokens)
    assert "outside the vocabulary" in stranger.failure
    assert base.tokens[:2] == stack.generate([(None, [5], 2)], **sampling)[0].tokens


def test_a_saved_table_takes_memory_only_for_the_rows_that_differ(tmp_path):
    model = make_model(tmp_path, tied=False)
    model.add_adapter("with tables", tables=True)
    model.add_adapter("resized", vocab=VOCAB + 1)
    stack = Stack(model, "cpu")
    assert stack.prepare("plain").pages == stack.prepare("with tables").pages >= stack.prepare("resized").pages - 1


def test_pissa_converted_by_peft_matches_and_leaves_the_base_alone(tmp_path):
    model = make_model(tmp_path, tied=False)
    trained = get_peft_model(copy.deepcopy(model.base), LoraConfig(r=4, target_modules=ALL, init_lora_weights="pissa"))
    trained.peft_config["default"].init_lora_weights = True
    trained.save_pretrained(tmp_path / "initial")
    trained.peft_config["default"].init_lora_weights = "pissa"
    for key, weight in trained.named_parameters():
        if "lora_" in key:
            weight.data += 0.1 * torch.randn_like(weight)
    trained.save_pretrained(model.adapters / "converted", path_initial_model_for_weight_conversion=tmp_path / "initial")
    Stack(model, "cpu").assert_matches_peft([("converted", prompt(5), 4), (None, prompt(5), 4)])


def test_scales_are_the_same_after_each_eviction_and_reload(tmp_path):
    model = make_model(tmp_path, tied=False)
    model.add_adapter(
        "scaled", 16, use_rslora=True, strength=0.1, alpha_pattern={"q_proj": 4, r"0\.self_attn.q_proj": 40}
    )
    stack = Stack(model, "cpu", slots=1)
    for name in ("scaled", "plain") * 4:
        stack.assert_matches_peft([(name, prompt(5), 2)])
    assert stack.scheduler.totals.adapter_evictions == 7
