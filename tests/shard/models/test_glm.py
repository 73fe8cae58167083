"""GLM-4.7-Flash: latent attention over a cache of latents, and experts behind a sigmoid router."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from lorafleet_router.config import Settings
from lorafleet_router.executor.budget import make_budget
from lorafleet_shard.config.sizes import BLOCK_TOKENS, shard_info, sizes
from lorafleet_shard.errors import AdapterError, ModelError
from lorafleet_shard.kernels.triton.latent_attention_launches import LatentAttentionLauncher
from lorafleet_shard.models import load_model_config
from lorafleet_shard.warmup import probe, self_check
from tests.shard.config.test_sizes import peak_bytes
from tests.shard.quantization.checkpoints import on_bitsandbytes
from tests.support.models import TinyModel, prompt
from tests.support.stack import BACKENDS, SLOW_TRITON, TRITON, Stack
from tests.support.threaded_shards import assert_shards_agree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

ATTENTION = ["q_a_proj", "q_b_proj", "q_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
USUAL = {
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 28,
    "kv_lora_rank": 75,
    "qk_nope_head_dim": 21,
    "qk_rope_head_dim": 10,
    "v_head_dim": 37,
    "rms_norm_eps": 0.05,  # far from that of the norms within attention
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 21,
    "experts_implementation": "eager",  # Transformers' default, a grouped GEMM, takes no odd sizes
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
# Every option the other way.
UNUSUAL = USUAL | {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": None,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 70,
    "v_head_dim": 8,
    "attention_bias": True,
    "rope_interleave": False,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    "mlp_layer_types": ["sparse", "dense"],
    "n_routed_experts": 5,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 2,
    "norm_topk_prob": False,
}
MODELS = {"usual": USUAL, "unusual": UNUSUAL}
# The other sizes of attention are the defaults.
REAL_ATTENTION = {
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "num_hidden_layers": 1,
    "initializer_range": 0.05,
}
ADAPTERS = ("plain", "folded", "dora", "biased")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {name: TinyModel(tmp_path_factory.mktemp(name), "glm4_moe_lite", **MODELS[name]) for name in MODELS}
    for model in made.values():
        norms = sorted({name.split(".")[-2] for name, _ in model.base.named_parameters() if "norm" in name})
        model.add_adapter("plain", targets="all-linear", strength=0.2)
        model.add_adapter("folded", 20, targets=["kv_b_proj"])
        model.add_adapter("dora", 3, targets=ATTENTION, strength=0.2, use_dora=True, modules_to_save=norms)
        model.add_adapter("biased", 2, targets=ATTENTION, strength=0.2, lora_bias=True)
    return made


@pytest.mark.parametrize("name", MODELS)
def test_a_mixed_batch_with_shared_prefixes_and_chunked_prefill_matches_peft(models, name):
    stack = Stack(models[name], "cpu", prefill_tokens=70)  # steps both with a graph and without
    requests = [((None, *ADAPTERS)[i % 5], [*prompt(17), *prompt(1 + i, seed=i + 1)], 5) for i in range(10)]
    stack.assert_matches_peft(requests[:5])
    stack.assert_matches_peft(requests[5:])
    assert stack.scheduler.totals.cached_tokens > 0


def test_a_context_of_several_chunks_of_keys_matches_peft(models):
    Stack(models["usual"], "cpu", context=512, prefill_tokens=300).assert_matches_peft([("folded", prompt(450), 3)])


@pytest.mark.parametrize("backend", TRITON)
def test_the_triton_kernels_match_peft(models, backend):
    Stack(models["usual"], backend).assert_matches_peft([("folded", prompt(4), 2), ("dora", prompt(2), 1)])


@pytest.mark.parametrize("backend", SLOW_TRITON)
@pytest.mark.parametrize("name", MODELS)
def test_the_triton_kernels_match_peft_in_mixed_steps_with_a_graph_and_without(models, name, backend, monkeypatch):
    monkeypatch.setattr("lorafleet_shard.kernels.triton.backend.GRAPH_SIZES", (1, 2, 4))
    stack = Stack(models[name], backend, prefill_tokens=14)
    stack.assert_matches_peft([("plain", prompt(13), 2), (None, prompt(2), 2), ("folded", prompt(3), 2)])
    stack.assert_matches_peft([("dora", prompt(3), 2), ("biased", prompt(2), 2)])


@pytest.mark.parametrize("backend", SLOW_TRITON)
def test_the_self_check_passes_with_keys_enough_to_be_split(models, backend):
    stack = Stack(models["unusual"], backend, rows=2, prefill_tokens=2, context=160)
    self_check.run(stack.runner, stack.decoder)


@pytest.mark.parametrize("backend", SLOW_TRITON)
def test_the_self_check_finds_a_fault_in_the_folded_lora(models, backend, monkeypatch):
    launcher = "lorafleet_shard.kernels.triton.launches.LatentAttentionLauncher"
    monkeypatch.setattr(launcher, lambda *arguments: LatentAttentionLauncher(*arguments[:-1], has_lora=False))
    stack = Stack(models["usual"], backend, rows=2, prefill_tokens=2, context=16)
    with pytest.raises(ModelError, match=r"the self-check failed.* with an adapter"):
        self_check.run(stack.runner, stack.decoder)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_real_sizes_of_attention_match_peft(tmp_path, backend):
    """A head's rows of kv_b_proj then span the pool's tiles, and a token's heads take two programs in float32."""
    model = TinyModel(tmp_path, "glm4_moe_lite", **REAL_ATTENTION)
    model.add_adapter("a", 20, targets=ATTENTION, strength=0.2, use_dora=True)
    Stack(model, backend, pages=1024).assert_matches_peft([("a", prompt(3), 2)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        pytest.param("interpreter", "float16", marks=pytest.mark.interpreter),
        pytest.param("gpu", "bfloat16", marks=pytest.mark.gpu),
    ],
)
def test_half_precision_stays_far_closer_to_peft_than_the_base_does(tmp_path, backend, dtype):
    many_heads = {"num_attention_heads": 17, "num_key_value_heads": 17, "num_hidden_layers": 1}
    model = TinyModel(tmp_path, "glm4_moe_lite", **USUAL | many_heads)
    model.add_adapter("a", targets=["kv_b_proj"], use_dora=True)
    [answer] = Stack(model, backend, dtype).generate([("a", prompt(4), 3)])
    own, base = (model.logprobs(name, answer.prompt, answer.tokens)[range(3), answer.tokens] for name in ("a", None))
    assert (torch.tensor(answer.logprobs) - own).norm() < 0.1 * (base - own).norm()


@pytest.mark.parametrize(("name", "adapter"), [("usual", "dora"), ("usual", "plain"), ("unusual", "biased")])
def test_three_shards_give_the_hidden_states_of_one(models, name, adapter, tmp_path):
    assert_shards_agree(models[name], adapter, tmp_path)


@pytest.mark.parametrize("saved", [False, True])
def test_qlora_matches_peft_on_bitsandbytes(tmp_path, saved):
    even = USUAL | {
        "moe_intermediate_size": 32,
        "q_lora_rank": 32,
        "kv_lora_rank": 64,
        "v_head_dim": 32,
        "qk_nope_head_dim": 22,
    }
    if not saved:  # --quantize applies to routed experts too, and bitsandbytes in Transformers does not
        even["mlp_layer_types"] = ["dense", "dense"]
    folder = TinyModel(tmp_path / "plain", "glm4_moe_lite", **even).folder
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = on_bitsandbytes(tmp_path, folder, quantization_config=config)
    if saved:
        model.folder = tmp_path / "nf4"
        model.base.save_pretrained(model.folder)
    model.add_adapter("a", targets=ATTENTION, strength=0.2)
    Stack(model, "cpu", quantize="" if saved else "bitsandbytes-nf4").assert_matches_peft([("a", prompt(9), 3)])


def test_the_cache_holds_one_latent_and_one_rope_key_for_each_token_and_layer(models):
    model = models["usual"]
    planned = sizes(load_model_config(model.folder), "float32", "cpu", triton=False)
    kv_caches = Stack(model, "cpu").runner.workspace.kv_caches
    assert planned.block == sum(cache[:, :BLOCK_TOKENS].nbytes for cache in kv_caches)
    assert planned.block == BLOCK_TOKENS * len(kv_caches) * (75 + 10) * 4


def test_the_budget_covers_the_weights_and_the_worst_steps_at_the_real_sizes_of_attention(tmp_path):
    model = TinyModel(tmp_path, "glm4_moe_lite", **REAL_ATTENTION)
    limits = Settings("", memory_limit=400 << 20, max_batch_size=8, max_batch_prefill_tokens=256)
    budget = make_budget(limits, shard_info(load_model_config(model.folder), "float32", "cpu", False, 1 << 40))
    stack = Stack(model, "cpu", **{field.name: value for field, value in budget.capacity.ListFields()})
    assert budget.weights == sum(weight.nbytes for weight in model.base.parameters())
    assert budget.scratch / 4 < peak_bytes(lambda: probe.warm_up(stack.runner)) <= budget.scratch


def test_an_activated_lora_matches_peft_and_is_refused_only_if_it_changes_kv_b_proj(models):
    model = models["usual"]
    model.add_adapter("folding", targets=ATTENTION, alora_invocation_tokens=[5, 6])
    model.add_adapter("before", targets=["q_b_proj", "kv_a_proj_with_mqa"], alora_invocation_tokens=[5, 6])
    stack = Stack(model, "cpu")
    stack.assert_matches_peft([("before", [*prompt(20), 5, 6, *prompt(3)], 3)])
    with pytest.raises(AdapterError, match=r"alora_invocation_tokens .* kv_b_proj"):
        stack.prepare("folding")


def test_the_layer_for_multi_token_prediction_is_left_out_as_transformers_does(tmp_path):
    model = TinyModel(tmp_path, "glm4_moe_lite", **USUAL)
    extra = "model.layers.2.eh_proj.weight"
    save_file({extra: torch.ones(48, 96)}, model.folder / "more.safetensors")
    path = model.folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"][extra] = "more.safetensors"
    path.write_text(json.dumps(index))
    Stack(model, "cpu").assert_matches_peft([(None, prompt(5), 2)])


@pytest.mark.parametrize(
    "change",
    [
        {"num_key_value_heads": 1},
        {"kv_lora_rank": None},
        {"rms_norm_eps": 0},
        {"n_group": 5},
        {"topk_group": 5},
        {"num_experts_per_tok": 7},
        {"scoring_func": "softmax"},
        {"mlp_layer_types": ["dense", "hashed"]},
        {"rope_parameters": {"partial_rotary_factor": 0.4}},
    ],
)
def test_what_would_be_served_wrongly_is_refused_by_name(models, tmp_path, change):
    config = json.loads((models["usual"].folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(
        ModelError, match="partial_rotary_factor" if "rope_parameters" in change else next(iter(change))
    ):
        load_model_config(tmp_path)
