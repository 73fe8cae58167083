"""Every family, on each back end, against unmerged PEFT in float32."""

import json

import pytest
import torch

from lorafleet_shard.warmup import self_check
from tests.support.models import ALL, MINISTRAL_ROPE, VOCAB, TinyModel, prompt
from tests.support.stack import BACKENDS, SLOW_BACKENDS, TRITON, Stack

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 64}
LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 7, "sliding_window": 11}
FAMILIES = {
    "llama2": {
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0},
    },
    "llama3": {
        "tie_word_embeddings": True,
        "rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "mistral": {"family": "mistral", "sliding_window": 13, "head_dim": 12},
    "ministral3": {"family": "ministral3", "head_dim": 12, "rope_parameters": MINISTRAL_ROPE},
    "qwen2": {
        "family": "qwen2",
        "hidden_size": 56,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "qwen3": {
        "family": "qwen3",
        "head_dim": 24,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "gemma2": {"family": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0} | GEMMA,
    "gemma3": {"family": "gemma3_text", "sliding_window_pattern": 2, "rope_scaling": LINEAR_ROPE} | GEMMA,
    "phi3": {
        "family": "phi3",
        "pad_token_id": None,
        "sliding_window": 15,
        "original_max_position_embeddings": 128,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 3.0], "long_factor": [2.0, 4.0, 9.0]},
    },
    "granite": {
        "family": "granite",
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.2,
        "logits_scaling": 0.5,
        "rms_norm_eps": 0.05,
    },
}


def each_family_on_each_backend():
    """Under the interpreter a family takes seconds, so only Gemma 2, which has the most options, is quick."""
    for family in FAMILIES:
        slow = [] if family == "gemma2" else [pytest.mark.slow]
        yield pytest.param(family, "cpu")
        yield pytest.param(family, "interpreter", marks=[pytest.mark.interpreter, *slow])
        yield pytest.param(family, "gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("family", "backend"), list(each_family_on_each_backend()))
def test_twelve_requests_with_shared_prefixes_and_chunked_prefill_match_peft(tmp_path, family, backend):
    model = TinyModel(tmp_path, **FAMILIES[family])
    model.add_three_adapters()
    stack = Stack(model, backend, prefill_tokens=14)
    requests = [([None, "a", "b", "c"][i % 4], prompt(16) + prompt(1 + i % 3, seed=i + 1), 3) for i in range(12)]
    stack.assert_matches_peft(requests)

    assert stack.scheduler.totals.cached_tokens > 0, "no prefix was shared"
    assert any(not all(step.samples) for step in stack.steps), "no prompt was cut into chunks"
    assert max(len({start.slot for start in step.starts}) for step in stack.steps) > 1, "adapters never shared a step"


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
def test_odd_ranks_and_base_rows_share_a_batch(tmp_path, backend):
    model = TinyModel(tmp_path, num_hidden_layers=1)
    names = [model.add_adapter(f"r{rank}", rank).name for rank in (48, 1, 64, 5, 8)]
    adapters = [*names[:2], None, *names[2:], None]
    requests = [(name, prompt(2 + i, i), 2 + (5 * i) % 4) for i, name in enumerate(adapters)]
    Stack(model, backend).assert_matches_peft(requests)


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
def test_a_reused_slot_shows_nothing_of_its_last_occupant(tmp_path, backend):
    model = TinyModel(tmp_path)
    model.add_adapter("full", 16)
    model.add_adapter("v", 4, ["v_proj"])
    model.add_adapter("up", 4, ["up_proj"])
    model.add_adapter("layer", 4, layers_to_transform=[1])
    stack = Stack(model, backend, slots=1)
    for name in ("full", "v", "up", "full", "layer", "v"):
        stack.assert_matches_peft([(name, prompt(5), 2)])
    assert stack.scheduler.totals.adapter_evictions == 5


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fused_adapter_equals_its_parts_with_one_a(tmp_path, backend):
    groups = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}

    def share_a(tensors):
        """Gives each part of a group the A of its first."""
        shared = dict(tensors)
        for first, *others in groups.values():
            for key, value in tensors.items():
                if f"{first}.lora_A" in key:
                    shared |= {key.replace(first, part): value for part in others}
        return shared

    def fuse(tensors):
        """Gives each group that one A, and its parts' Bs one above the other."""
        fused = {}
        for name, parts in groups.items():
            first = parts[0]
            for key, value in tensors.items():
                if f"{first}.lora_A" in key:
                    fused[key.replace(first, name)] = value
                elif f"{first}.lora_B" in key:
                    fused[key.replace(first, name)] = torch.cat([tensors[key.replace(first, part)] for part in parts])
        return fused

    model = TinyModel(tmp_path)
    model.add_adapter("separate", 4, [part for parts in groups.values() for part in parts])
    model.copy_adapter("separate", "shared", share_a)
    model.copy_adapter("shared", "fused", fuse, target_modules=list(groups))
    [answer] = Stack(model, backend).generate([("fused", prompt(6), 3)])
    model.assert_matches("shared", answer.prompt, answer.tokens, answer.logprobs)


@pytest.mark.parametrize("backend", TRITON)
def test_steps_too_large_for_a_graph_match_peft(tmp_path, backend, monkeypatch):
    monkeypatch.setattr("lorafleet_shard.kernels.triton.backend.GRAPH_SIZES", (1, 2, 4))
    monkeypatch.setattr("lorafleet_shard.kernels.triton.launches.SHRINK_SPLITS", 2)  # the hidden size is three tiles
    model = TinyModel(tmp_path, num_hidden_layers=1, hidden_size=168, intermediate_size=200, head_dim=8)
    model.add_three_adapters()
    stack = Stack(model, backend, prefill_tokens=64, context=512)
    stack.assert_matches_peft([("c", prompt(3), 4), ("a", prompt(47), 2), (None, prompt(9), 2), ("b", prompt(12), 2)])
    stack.assert_matches_peft([(None, prompt(140, seed=1), 2)])  # its decode splits the keys


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 8}},
        {"rope_scaling": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 32},
        {"rope_theta": 123.0},
    ],
)
def test_rope_settings_in_their_older_spelling_match(tmp_path, rope):
    model = TinyModel(tmp_path, **rope)
    path = model.folder / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    path.write_text(json.dumps(config | rope))
    Stack(model, "cpu", context=512, prefill_tokens=300).assert_matches_peft([(None, prompt(400), 4)])


def test_a_window_longer_than_a_query_tile_matches(tmp_path):
    model = TinyModel(tmp_path, "mistral", sliding_window=150)
    requests = [(None, prompt(length, length), 6) for length in (450, 148, 20)]
    Stack(model, "cpu", context=512, prefill_tokens=300).assert_matches_peft(requests)


def test_scales_follow_rslora_and_the_first_matching_pattern(tmp_path):
    model = TinyModel(tmp_path)
    model.add_adapter("rs", 16, use_rslora=True, strength=0.1)
    patterns = {"q_proj": 4, "layers.0.self_attn.q_proj": 40, "^model.layers.1.*up_proj": 2}
    model.add_adapter("patterns", rank_pattern=patterns, alpha_pattern={"layers.1.self_attn.v_proj": 24, "v_proj": 3})
    model.add_adapter("widest", 512, ["v_proj", "down_proj"])
    Stack(model, "cpu").assert_matches_peft([(name, prompt(9), 4) for name in ("rs", "patterns", "widest")])


def test_preempted_sequences_still_match_peft(tiny):
    stack = Stack(tiny, "cpu", blocks=10, slots=2)
    stack.assert_matches_peft([([None, "a", "b", "c"][i % 4], prompt(10 + i, i), 60) for i in range(8)])
    assert stack.scheduler.totals.preemptions > 0


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("cpu", "bfloat16"),
        pytest.param("cpu", "float16", marks=pytest.mark.slow),  # each dtype compiles kernels of its own
        pytest.param("interpreter", "float16", marks=pytest.mark.interpreter),
        pytest.param("gpu", "float16", marks=pytest.mark.gpu),
        pytest.param("gpu", "bfloat16", marks=pytest.mark.gpu),
    ],
)
def test_half_precision_stays_far_closer_to_peft_than_the_base_does(tiny, backend, dtype):
    stack = Stack(tiny, backend, dtype, context=1024, prefill_tokens=1024)
    for answer in stack.generate([("a", prompt(600 if backend == "gpu" else 20), 4), ("c", prompt(7), 4)]):
        own, base = (
            tiny.logprobs(name, answer.prompt, answer.tokens)[range(4), answer.tokens]
            for name in (answer.adapter, None)
        )
        assert (torch.tensor(answer.logprobs) - own).norm() < 0.1 * (base - own).norm()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nan_fails_alone_and_leaves_nothing_behind(tiny, backend):
    stack = Stack(tiny, backend, blocks=5)
    stack.decoder.embedding[2] = torch.nan
    first, broken = stack.generate([("a", prompt(3), 3), ("a", [2] * 12, 3)])
    assert "NaN" in broken.failure
    tiny.assert_matches("a", first.prompt, first.tokens, first.logprobs)
    stack.assert_matches_peft([(None, prompt(length), 2) for length in (2, 9, 5)])  # in blocks that held NaN


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
@pytest.mark.parametrize("family", ["gemma2", "gemma3", "phi3", "granite"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_change_the_norms_and_the_scaled_embedding_and_head_of_these_families(tmp_path, family, backend):
    model = TinyModel(tmp_path, **FAMILIES[family] | {"tie_word_embeddings": False})
    norms = [name.split(".")[-2] for name, _ in model.base.named_parameters() if "norm" in name]
    model.add_adapter("inside", use_dora=True, targets=[*ALL, "embed_tokens"], modules_to_save=sorted(set(norms)))
    model.add_adapter("head", targets=["o_proj", "lm_head"], trainable_token_indices=[5])
    model.add_adapter("resized", targets=["o_proj"], vocab=VOCAB + 3)
    stack = Stack(model, backend)
    stack.assert_matches_peft([(name, [5, 6, 7], 2) for name in ("inside", "head", "resized", None)])
    if backend != "cpu":
        self_check.run(stack.runner, stack.decoder)


def test_gemma_3_in_its_older_spelling_matches(tmp_path):
    older = {
        "rope_theta": 500.0,
        "rope_local_base_freq": 50.0,
        "rope_scaling": LINEAR_ROPE,
        "sliding_window_pattern": 2,
    }
    model = TinyModel(tmp_path, **FAMILIES["gemma3"] | older)
    path = model.folder / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"], config["layer_types"]
    path.write_text(json.dumps(config | older))
    Stack(model, "cpu").assert_matches_peft([(None, prompt(40), 4)])
