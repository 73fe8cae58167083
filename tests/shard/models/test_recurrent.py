"""Models with recurrent layers: Qwen3.5's gated DeltaNet and gated attention, and Nemotron-H's Mamba-2."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from lorafleet.cli.peft_reference import load_reference
from lorafleet_shard.config.lora_layout import choose_lora_layout
from lorafleet_shard.config.qwen3_5 import qwen3_5_text
from lorafleet_shard.config.sizes import sizes
from lorafleet_shard.errors import AdapterError, ModelError
from lorafleet_shard.models import load_model_config
from lorafleet_shard.warmup import self_check
from tests.shard.quantization.checkpoints import on_bitsandbytes
from tests.support.models import VOCAB, TinyModel, prompt
from tests.support.stack import SLOW_TRITON, Stack
from tests.support.threaded_shards import assert_shards_agree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LINEAR = "linear_attention"
FULL = "full_attention"
QWEN = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 1]},
}
# Its one value head is wider than what any kernel takes at once.
WIDE_QWEN = QWEN | {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_value_head_dim": 70,
    "linear_conv_kernel_dim": 3,
    "attention_bias": True,
    "tie_word_embeddings": True,
}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
NEMOTRON = {
    "hybrid_override_pattern": "M-*M-",
    "head_dim": 12,
    "mamba_num_heads": 6,
    "mamba_head_dim": 18,
    "ssm_state_size": 10,
    "n_groups": 3,
    "chunk_size": 16,
    "use_bias": True,
    "mlp_bias": True,
}
# As Nemotron 3 Nano. Transformers' default for experts, a grouped GEMM, takes no odd sizes.
NEMOTRON_EXPERTS = NEMOTRON | {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 6,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 21,
    "moe_shared_expert_intermediate_size": 30,
    "routed_scaling_factor": 2.5,
    "experts_implementation": "eager",
}
MODELS = {
    "qwen3_5": {"family": "qwen3_5", "text_config": QWEN, "vision_config": TOWER | {"num_position_embeddings": 16}},
    "qwen3_5_text": {"family": "qwen3_5_text"} | WIDE_QWEN,
    "nemotron_h": {"family": "nemotron_h"} | NEMOTRON,
    "experts": {"family": "nemotron_h"} | NEMOTRON_EXPERTS | {"mlp_bias": False, "use_conv_bias": False},
    "latent_experts": {"family": "nemotron_h", "moe_latent_size": 20} | NEMOTRON_EXPERTS,  # as Nemotron 3 Super
}
ADAPTERS = ("plain", "narrow", "affine", "tables")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {name: TinyModel(tmp_path_factory.mktemp(name), **options) for name, options in MODELS.items()}
    for name, model in made.items():
        is_mamba = model.base.config.model_type == "nemotron_h"
        # PEFT refuses LoRA on the out_proj of Mamba.
        everything = {"targets": "all-linear", "exclude_modules": ["out_proj"] if is_mamba else None, "strength": 0.2}
        in_text = [name for name, _ in model.base.named_modules() if "visual" not in name]
        norms = [name for name in in_text if name.endswith(("norm", "norm_f"))]
        stacks = ["experts.up_proj", "experts.down_proj", "gate.weight"] if "experts" in name else None
        model.add_adapter("plain", **everything, target_parameters=stacks)
        model.add_adapter("narrow", 20, ["in_proj"] if is_mamba else ["in_proj_a", "in_proj_b"])
        model.add_adapter("affine", 3, **everything, use_dora=True, modules_to_save=norms)
        model.add_adapter("tables", targets=["embeddings" if is_mamba else "embed_tokens", "lm_head"])
    return made


@pytest.mark.parametrize(
    ("name", "whole", "parts"),
    [
        ("qwen3_5", "in_proj_qkv", {"in_proj_q": slice(30), "in_proj_k": slice(30, 60), "in_proj_v": slice(60, None)}),
        ("nemotron_h", "in_proj", {"gate_proj": slice(108), "x_proj": slice(108, 216)}),
    ],
)
def test_tinkers_names_for_parts_of_a_projection_and_for_the_head_are_read(models, name, whole, parts):
    def only_those_rows(tensors):
        for key, value in tensors.items():
            if key.endswith("in_proj.lora_B.weight"):
                value[216:] = 0
        return tensors

    def split(tensors):
        result = {key.replace("lm_head", "unembed_tokens"): own for key, own in tensors.items() if "lm_head" in key}
        for key, value in tensors.items():
            for part, rows in parts.items() if whole in key else ():
                result[key.replace(whole, part)] = value[rows] if "lora_B" in key else value
        return result

    model = models[name]
    model.add_adapter("trained", 4, [whole, "lm_head"])
    model.copy_adapter("trained", "whole", only_those_rows)
    model.copy_adapter("whole", "tinker", split, target_modules="all-linear")
    [answer] = Stack(model, "cpu").generate([("tinker", prompt(6), 3)])
    model.assert_matches("whole", answer.prompt, answer.tokens, answer.logprobs)


# Chunks of 2 are shorter than the convolution, and steps of 70 get no graph.
@pytest.mark.parametrize(("name", "prefill_tokens"), [("qwen3_5", 2), *((name, 70) for name in MODELS)])
def test_a_mixed_batch_with_chunked_prefill_matches_peft(models, name, prefill_tokens):
    stack = Stack(models[name], "cpu", prefill_tokens=prefill_tokens, rows=4)  # so later requests reuse a state's slot
    stack.assert_matches_peft([((None, *ADAPTERS)[i % 5], prompt(1 + 9 * i, seed=i), 5) for i in range(7)])


@pytest.mark.parametrize("backend", SLOW_TRITON)
@pytest.mark.parametrize("name", ["qwen3_5", "latent_experts"])
def test_the_triton_kernels_match_peft(models, name, backend, monkeypatch):
    monkeypatch.setattr("lorafleet_shard.kernels.triton.backend.GRAPH_SIZES", (1, 4))
    stack = Stack(models[name], backend, prefill_tokens=6)
    stack.assert_matches_peft([("plain", prompt(6), 2), (None, prompt(2), 2)])
    stack.assert_matches_peft([("affine", prompt(1), 2)])


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_a_second_turn_and_preempted_sequences_match_peft(models, name):
    stack = Stack(models[name], "cpu", blocks=6)
    [first] = stack.generate([("plain", prompt(30), 6)])
    stack.assert_matches_peft([("plain", [*first.prompt, *first.tokens, 9, 8], 3)])
    assert stack.scheduler.totals.cached_tokens > 0
    stack.assert_matches_peft([(adapter, prompt(14, seed=1), 24) for adapter in (None, "plain", "narrow")])
    assert stack.scheduler.totals.preemptions > 0


@pytest.mark.parametrize("backend", SLOW_TRITON)
@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
def test_the_self_check_passes(models, name, backend):
    stack = Stack(models[name], backend, rows=2, prefill_tokens=2, context=16)
    self_check.run(stack.runner, stack.decoder)


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "latent_experts"])
@pytest.mark.parametrize("adapter", ["plain", "affine"])
def test_three_shards_give_the_hidden_states_of_one(models, name, adapter, tmp_path):
    assert_shards_agree(models[name], adapter, tmp_path)


def test_more_shards_than_key_heads_are_refused(models):
    with pytest.raises(ModelError, match="3 key heads or groups in its recurrent layers; --num-shard 3 is the most"):
        load_model_config(models["qwen3_5"].folder).split(4)


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_a_state_of_nan_fails_alone_and_leaves_nothing_behind(models, name):
    stack = Stack(models[name], "cpu", rows=2)
    stack.decoder.embedding[2] = torch.nan
    first, broken = stack.generate([("plain", prompt(3), 3), ("plain", [2] * 5, 3)])
    assert "NaN" in broken.failure
    models[name].assert_matches("plain", first.prompt, first.tokens, first.logprobs)
    stack.assert_matches_peft([(None, prompt(length), 2) for length in (1, 2)])


@pytest.mark.parametrize("quantize", ["", "fp8"])
def test_an_adapter_of_either_class_is_served_and_checked_in_its_own(models, quantize):
    model = models["qwen3_5"]

    def of_the_text_model(tensors):
        return {key.replace(".language_model", ""): value for key, value in tensors.items() if "language_model" in key}

    model.copy_adapter("plain", "text", of_the_text_model, target_modules="all-linear")
    stack = Stack(model, "cpu", quantize=quantize)
    for adapter in ("plain", "text"):
        assert_check_agrees(stack, adapter)


@pytest.mark.parametrize("name", ["nemotron_h", pytest.param("latent_experts", marks=pytest.mark.slow)])
def test_check_judges_a_quantised_nemotron(models, name):
    assert_check_agrees(Stack(models[name], "cpu", quantize="fp8"), "plain")


def assert_check_agrees(stack, adapter):
    [answer] = stack.generate([(adapter, prompt(9), 1)])
    reference = load_reference(stack.model.folder, stack.decoder.config, stack.model.adapters / adapter, VOCAB)
    expected = reference(input_ids=torch.tensor([answer.prompt])).logits[0, -1].log_softmax(0)
    assert answer.logprobs == pytest.approx(expected[answer.tokens].tolist(), abs=1e-3)


@pytest.mark.parametrize("saved", [False, True])
def test_qlora_matches_peft_on_bitsandbytes(models, tmp_path, saved):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    folder = TinyModel(tmp_path / "plain", "qwen3_5_text", **QWEN | {"linear_value_head_dim": 8}).folder
    model = on_bitsandbytes(tmp_path, folder, quantization_config=config)
    if saved:
        model.folder = tmp_path / "nf4"
        model.base.save_pretrained(model.folder)
    model.add_adapter("a", targets="all-linear", strength=0.2)
    Stack(model, "cpu", quantize="" if saved else "bitsandbytes-nf4").assert_matches_peft([("a", prompt(9), 3)])


def test_the_gates_few_outputs_do_not_narrow_the_tiles_of_the_cpus_pool():
    sizes_of_27b = {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24, "vocab_size": 248_320}
    config = qwen3_5_text(
        {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "linear_num_value_heads": 48} | sizes_of_27b
    )
    assert choose_lora_layout(config, triton=False).width == 1024


def test_the_plan_counts_every_weight(models):
    model = models["nemotron_h"]
    planned = sizes(load_model_config(model.folder), "float32", "cpu", triton=False)
    assert planned.weights == sum(tensor.nbytes for tensor in model.base.state_dict().values())


def test_the_layers_for_multi_token_prediction_are_left_out(tmp_path):
    model = TinyModel(tmp_path, "qwen3_5_text", **QWEN)
    save_file({"mtp.fc.weight": torch.ones(48, 96)}, model.folder / "more.safetensors")
    path = model.folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"]["mtp.fc.weight"] = "more.safetensors"
    path.write_text(json.dumps(index))
    Stack(model, "cpu").assert_matches_peft([(None, prompt(5), 2)])


def test_tinkers_w1_is_the_up_proj_of_experts_that_have_no_gate(models):
    model = models["experts"]
    model.add_adapter("up", 4, [], target_parameters=["experts.up_proj"])

    def as_tinker_saves_it(tensors):
        saved = {}
        for key, tensor in tensors.items():
            stacked = tensor.view(6, 4, -1) if "lora_A" in key else tensor.view(-1, 4, 6).permute(2, 0, 1)
            saved[key.replace("experts.", "experts.w1.")] = stacked.contiguous()
            saved[key.replace("experts.", "experts.w3.")] = torch.empty(0)
        return saved

    model.copy_adapter("up", "tinker", as_tinker_saves_it, target_modules="all-linear", target_parameters=None)
    [answer] = Stack(model, "cpu").generate([("tinker", prompt(6), 3)])
    model.assert_matches("up", answer.prompt, answer.tokens, answer.logprobs)


def test_an_adapter_that_trains_the_convolution_is_refused(models):
    model = models["qwen3_5_text"]
    model.add_adapter("convolution", targets=["in_proj_z"], modules_to_save=["conv1d"])
    with pytest.raises(AdapterError, match="conv1d"):
        Stack(model, "cpu").prepare("convolution")


def config_with(model, folder, change):
    config = json.loads((model.folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    return load_model_config(folder)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_5_text", {"layer_types": None, "full_attention_interval": 2}),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M-*M-"}),
        ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "attention", "mamba", "mlp"]}),
        ("nemotron_h", {"n_groups": 1, "mamba_n_groups": 3, "time_step_limit": [0.0, float("inf")]}),
    ],
)
def test_earlier_spellings_of_the_config_mean_the_same(models, tmp_path, name, change):
    assert config_with(models[name], tmp_path, change) == load_model_config(models[name].folder)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_5_text", {"hidden_act": "gelu_new"}),
        ("qwen3_5_text", {"attn_output_gate": False}),
        ("qwen3_5_text", {"layer_types": [LINEAR, FULL, "sliding_attention"]}),
        ("qwen3_5_text", {"layer_types": [LINEAR] * 3}),
        ("qwen3_5_text", {"linear_num_key_heads": 2}),
        ("nemotron_h", {"mlp_hidden_act": "silu"}),
        ("nemotron_h", {"time_step_limit": [0.01, 0.1]}),
        ("nemotron_h", {"layers_block_type": ["mamba", "hyena"]}),
        ("nemotron_h", {"layers_block_type": ["mamba", "mlp"]}),
    ],
)
def test_what_would_be_served_wrongly_is_refused_by_name(models, tmp_path, name, change):
    with pytest.raises(ModelError, match=next(iter(change))):
        config_with(models[name], tmp_path, change)
