"""Models that run in their own Transformers class, against unmerged PEFT in float32."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lorafleet.launch import hub
from lorafleet_shard.config.families import FAMILIES as FUSED_FAMILIES
from lorafleet_shard.config.sizes import sizes
from lorafleet_shard.errors import AdapterError, ModelError
from lorafleet_shard.models import load_model_config
from lorafleet_shard.models.transformers_weights import load_shard
from lorafleet_shard.warmup import self_check, transformers_check
from tests.support.models import ALL, VOCAB, TinyModel, prompt
from tests.support.stack import SLOW_TRITON, Stack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
ATTENTION = ALL[:4]
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 8}
SHARED = {"shared_expert_intermediate_size": 24}
# For each: its config, and the modules to adapt.
FAMILIES = {
    "gpt2": ({"num_key_value_heads": 6, "scale_attn_by_inverse_layer_idx": True}, ["c_attn", "c_proj", "c_fc"]),
    "olmo2": ({}, ALL),
    "phi": ({}, ["q_proj", "v_proj", "dense", "fc1", "fc2"]),
    "cohere": ({"use_qk_norm": True, "logit_scale": 0.5}, ALL),
    "olmoe": (EXPERTS | {"num_experts": 3, "pad_token_id": None}, ATTENTION),
    "qwen2_moe": (
        EXPERTS | {"num_experts": 3, "moe_intermediate_size": 20, "mlp_only_layers": [1]} | SHARED,
        ATTENTION,
    ),
}


def make_model(folder, family):
    config, targets = FAMILIES[family]
    model = TinyModel(folder, family, **config)
    model.add_adapter("a", targets=targets)
    model.add_adapter("dora", 3, targets=targets, use_dora=True)
    return model


def requests(*names):
    return [(name, prompt(16) + prompt(1 + i % 3, seed=i + 1), 3) for i, name in enumerate(names)]


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_with_shared_prefixes_and_chunked_prefill_match_peft(tmp_path, family):
    stack = Stack(make_model(tmp_path, family), "cpu", prefill_tokens=14)
    stack.assert_matches_peft(requests(*[None, "a", "dora"] * 3))
    assert stack.scheduler.totals.cached_tokens > 0
    assert "Transformers" in stack.decoder.config.runs_in


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("mixtral", {"hidden_act": "gelu"}),
        ("mixtral", {"partial_rotary_factor": 0.5}),
        ("qwen3_moe", {"num_local_experts": 0}),
    ],
)
def test_a_family_of_experts_keeps_its_class_for_an_option_that_the_fused_decoder_lacks(tmp_path, family, option):
    model = TinyModel(tmp_path, family, **EXPERTS | {"num_local_experts": 3} | option)
    model.add_adapter("a", targets=ATTENTION)
    Stack(model, "cpu").assert_matches_peft(requests("a"))
    with pytest.raises(ModelError, match=next(iter(option))):
        load_model_config(model.folder, quantize="fp8")


@pytest.mark.parametrize("backend", SLOW_TRITON)
def test_the_gpu_kernels_plug_in_too(tmp_path, backend):
    stack = Stack(make_model(tmp_path, "olmoe"), backend, rows=3, context=16)
    stack.assert_matches_peft([(name, prompt(13), 2) for name in (None, "a", "dora")])
    self_check.run(stack.runner, stack.decoder)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_half_precision_passes_the_check_at_start(tmp_path, dtype):
    [answer] = Stack(make_model(tmp_path, "olmoe"), "cpu", dtype).generate([("a", prompt(5), 3)])
    assert len(answer.tokens) == 3


@pytest.mark.parametrize(("family", "embedding"), [("gpt2", "wte"), ("phi", "embed_tokens")])
def test_adapters_change_an_embedding_and_head_that_have_other_names_or_a_bias(tmp_path, family, embedding):
    model = make_model(tmp_path, family)
    [first, *_] = FAMILIES[family][1]
    configs = {
        "lora": {"targets": [embedding, "lm_head"], "tables": True},
        "head dora": {"targets": ["lm_head"], "use_dora": True},
        "saved": {"targets": [first], "modules_to_save": [embedding, "lm_head"], "vocab": VOCAB + 3},
        "rows": {"targets": [first], "trainable_token_indices": {embedding: [5]}},
        "biases": {"targets": [first], "bias": "lora_only"},
    }
    for name, config in configs.items():
        model.add_adapter(name, **config)
    Stack(model, "cpu").assert_matches_peft([(name, [5, 6, 5], 4) for name in (None, *configs)])


def test_adapters_on_experts_are_refused_whole(tmp_path):
    model = make_model(tmp_path, "qwen2_moe")
    both = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    model.add_adapter("fused", 4, ["q_proj"], target_parameters=both)
    model.add_adapter("half", 4, ["q_proj"], target_parameters=both[:1])
    model.copy_adapter("fused", "unmarked", target_parameters=None)
    separate = {
        f"base_model.model.model.layers.0.mlp.experts.{expert}.up_proj.lora_{half}.weight": torch.ones(shape)
        for expert in range(3)
        for half, shape in (("A", (8, 48)), ("B", (20, 8)))
    }
    model.copy_adapter("a", "separate", lambda own: own | separate, target_modules=[*ATTENTION, "up_proj"])
    # Only layer 1 has an MLP without experts.
    absent = {key.replace("experts.0.", ""): value for key, value in separate.items() if "experts.0." in key}
    model.copy_adapter("a", "absent", lambda own: own | absent, target_modules=[*ATTENTION, "up_proj"])
    stack = Stack(model, "cpu")
    for name in ("fused", "half", "unmarked", "separate"):
        with pytest.raises(AdapterError, match=r"LoRA on experts is not supported|target_parameters"):
            stack.prepare(name)
    with pytest.raises(AdapterError, match="no module of this model"):
        stack.prepare("absent")


@pytest.mark.parametrize("family", ["gpt2", "qwen2_moe"])
def test_the_budget_counts_what_each_shard_keeps(tmp_path, family):
    folder = TinyModel(tmp_path, family, **FAMILIES[family][0]).folder
    whole = sizes(load_model_config(folder), "float16", "cuda", True).weights
    for part in load_model_config(folder).split(3):
        kept = load_shard(part, folder, torch.device("cpu"), torch.float16).parameters()
        counted = sizes(part, "float16", "cuda", True).weights
        assert sum(weight.untyped_storage().nbytes() for weight in kept) == counted < 0.7 * whole


@pytest.mark.parametrize("family", ["olmoe", "qwen2_moe"])
def test_each_shard_keeps_only_its_own_experts(tmp_path, family):
    folder = TinyModel(tmp_path, family, **FAMILIES[family][0]).folder
    for part, count in zip(load_model_config(folder).split(2), (2, 1), strict=True):
        kept = load_shard(part, folder, torch.device("cpu"), torch.float16).named_parameters()
        assert {len(weight) for name, weight in kept if ".experts." in name} == {count}


def test_an_adapter_that_changes_a_norm_is_refused(tmp_path):
    model = make_model(tmp_path, "gpt2")
    model.add_adapter("norm", targets=["c_attn"], modules_to_save=["ln_f"])
    with pytest.raises(AdapterError, match="ln_f"):
        Stack(model, "cpu").prepare("norm")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "mamba"}, "replace its attention"),
        ({"model_type": "bloom"}, "replace its attention"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "bert"}, "an encoder"),
        ({"model_type": "distilbert"}, "not a causal language model"),
        ({"model_type": "olmo2", "is_causal": False}, "an encoder"),
        ({"model_type": "lfm2", "num_hidden_layers": 1, "layer_types": ["conv"]}, "the kind conv"),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 1}, "kv_lora_rank"),
        ({"model_type": "gpt2", "quantization_config": {"quant_method": "gptq"}}, "cannot be served quantised"),
    ],
)
def test_what_cannot_be_served_is_refused_from_its_config(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=reason):
        load_model_config(tmp_path)


@pytest.mark.slow
def test_the_router_has_another_process_refuse_it_before_any_download(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    with pytest.raises(ModelError, match=r"^model_type 'mamba' cannot be served"):
        hub.check_early(str(tmp_path), None, 1)


def test_attention_sinks_are_refused_at_start(tmp_path, monkeypatch):
    monkeypatch.delitem(FUSED_FAMILIES, "gpt_oss")  # so that its class stands for any that has sinks
    model = TinyModel(tmp_path, "gpt_oss", num_local_experts=3, **EXPERTS)
    with pytest.raises(ModelError, match="sinks"):
        Stack(model, "cpu")


@pytest.mark.parametrize(
    ("part", "change", "reason"),
    [
        ("Olmo2MLP", lambda y: y + y.roll(1, 1), "hidden states are off"),
        ("Olmo2ForCausalLM", lambda y: type(y)(logits=20 * (y.logits / 20).tanh()), "changes its logits"),
    ],
)
def test_the_check_at_start_refuses_a_class_with_a_habit_that_its_config_does_not_show(
    tmp_path, monkeypatch, part, change, reason
):
    model = TinyModel(tmp_path, "olmo2")
    module = getattr(transformers.models.olmo2.modeling_olmo2, part)
    forward = module.forward
    monkeypatch.setattr(module, "forward", lambda *args, **kwargs: change(forward(*args, **kwargs)))
    with pytest.raises(ModelError, match=reason):
        Stack(model, "cpu")


def test_the_check_at_start_judges_the_worst_token_in_float32_and_the_median_one_in_half_precision(
    tmp_path, monkeypatch
):
    model = TinyModel(tmp_path, "olmo2")
    through_engine = transformers_check._through_engine

    def spoil(tokens):
        def spoiled(*arguments):
            hidden = through_engine(*arguments)
            hidden[:, tokens] *= 2
            return hidden

        monkeypatch.setattr(transformers_check, "_through_engine", spoiled)

    spoil(-1)
    Stack(model, "cpu", "bfloat16")
    with pytest.raises(ModelError, match="hidden states are off"):
        Stack(model, "cpu", "float32")
    spoil(slice(transformers_check.PROMPT, None))  # every decoded token, as state outside the KV cache would
    with pytest.raises(ModelError, match="hidden states are off"):
        Stack(model, "cpu", "bfloat16")


def test_a_cut_off_file_is_refused_without_a_traceback(tmp_path):
    model = TinyModel(tmp_path, "olmo2")
    path = min(model.folder.glob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ModelError, match=path.name):
        Stack(model, "cpu")


def test_a_checkpoint_that_lacks_a_tensor_is_refused_though_transformers_would_make_it_up(tmp_path):
    model = TinyModel(tmp_path, "olmo2")
    for path in model.folder.glob("*.safetensors"):
        save_file({k: v.clone() for k, v in load_file(path).items() if k != "model.norm.weight"}, path)
    with pytest.raises(ModelError, match=r"model.norm.weight is missing"):
        Stack(model, "cpu")
