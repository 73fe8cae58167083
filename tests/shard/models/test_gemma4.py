"""Gemma 4: heads of two sizes, shared keys and values, per-layer inputs, and keys that are also the values."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from lorafleet_shard.config.sizes import BLOCK_TOKENS, sizes
from lorafleet_shard.errors import AdapterError, ModelError
from lorafleet_shard.models import load_model_config
from lorafleet_shard.warmup import self_check
from tests.shard.quantization.checkpoints import on_bitsandbytes
from tests.support.models import VOCAB, TinyModel, prompt
from tests.support.stack import SLOW_TRITON, Stack
from tests.support.threaded_shards import assert_shards_agree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SLIDING = "sliding_attention"
FULL = "full_attention"
IMAGE = 7
TEXT = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 11, "final_logit_softcapping": 5.0, "pad_token_id": 3}
# As the E2B and E4B models.
SMALL = TEXT | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": VOCAB,
}
# As the 12B and 31B models.
LARGE = TEXT | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "small": {
        "family": "gemma4",
        "text_config": SMALL,
        "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        "image_token_id": IMAGE,
    },
    "large": {"family": "gemma4_text", "hidden_size_per_layer_input": 0, "attention_bias": True} | LARGE,
    "unified": {
        "family": "gemma4_unified",
        "text_config": LARGE,
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
        "audio_config": {"audio_embed_dim": 16},
        "image_token_id": IMAGE,
    },
}
ADAPTERS = ("plain", "keys", "affine", "tables")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {name: TinyModel(tmp_path_factory.mktemp(name), **options) for name, options in MODELS.items()}
    for model in made.values():
        in_text = [name for name, _ in model.base.named_modules() if "vision" not in name and "audio" not in name]
        norms = [name for name in in_text if name.endswith("norm") and "v_norm" not in name]
        model.add_adapter("plain", targets="all-linear", strength=0.2)
        model.add_adapter("keys", 20, targets=r"(?!.*vision).*\.k_proj", strength=0.2)
        model.add_adapter("affine", 3, targets="all-linear", strength=0.2, use_dora=True, modules_to_save=norms)
        model.add_adapter("tables", targets=["embed_tokens", "lm_head"])
    return made


@pytest.mark.parametrize("name", MODELS)
def test_a_mixed_batch_with_shared_prefixes_and_chunked_prefill_matches_peft(models, name):
    stack = Stack(models[name], "cpu", prefill_tokens=70)  # steps both with a graph and without
    requests = [((None, *ADAPTERS)[i % 5], [IMAGE, *prompt(16), *prompt(1 + i, seed=i + 1)], 5) for i in range(10)]
    stack.assert_matches_peft(requests[:5])
    stack.assert_matches_peft(requests[5:])
    assert stack.scheduler.totals.cached_tokens > 0


@pytest.mark.parametrize("backend", SLOW_TRITON)
@pytest.mark.parametrize("name", ["small", "large"])
def test_the_triton_kernels_match_peft(models, name, backend, monkeypatch):
    monkeypatch.setattr("lorafleet_shard.kernels.triton.backend.GRAPH_SIZES", (1, 2, 4))
    stack = Stack(models[name], backend, prefill_tokens=14)
    stack.assert_matches_peft([("plain", [IMAGE, *prompt(12)], 2), (None, prompt(2), 2)])
    stack.assert_matches_peft([("affine", prompt(3), 2)])


@pytest.mark.parametrize("backend", SLOW_TRITON)
def test_the_self_check_passes(models, backend):
    stack = Stack(models["small"], backend, rows=2, prefill_tokens=2, context=16)
    self_check.run(stack.runner, stack.decoder)


@pytest.mark.parametrize("name", ["small", "large"])
def test_three_shards_give_the_hidden_states_of_one(models, name, tmp_path):
    assert_shards_agree(models[name], "affine", tmp_path)


@pytest.mark.parametrize("saved", [False, True])
def test_qlora_matches_peft_on_bitsandbytes(tmp_path, saved):
    folder = TinyModel(tmp_path / "plain", "gemma4_text", **SMALL).folder
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = on_bitsandbytes(tmp_path, folder, quantization_config=config)
    if saved:
        model.folder = tmp_path / "nf4"
        model.base.save_pretrained(model.folder)
    model.add_adapter("a", targets="all-linear", strength=0.2)
    Stack(model, "cpu", quantize="" if saved else "bitsandbytes-nf4").assert_matches_peft([("a", prompt(9), 3)])


def test_layers_that_share_keys_and_values_take_no_kv_cache(models):
    model = models["small"]
    planned = sizes(load_model_config(model.folder), "float32", "cpu", triton=False)
    kv_caches = Stack(model, "cpu", windows=[]).runner.workspace.kv_caches
    assert [cache.shape[2:] for cache in kv_caches] == [(2, 8), (2, 16), (0, 8), (0, 16)]
    assert planned.block == sum(cache[:, :BLOCK_TOKENS].nbytes for cache in kv_caches)
    text_model = model.base.model.language_model
    head = model.base.lm_head.weight  # tied, but the CPU's kernels keep a copy
    assert planned.weights == head.nbytes + sum(tensor.nbytes for tensor in text_model.state_dict().values())


def test_tensors_for_the_keys_of_a_sharing_layer_are_left_out_as_transformers_and_peft_do(tmp_path):
    model = TinyModel(tmp_path, "gemma4_text", **SMALL)
    unused = "model.layers.3.self_attn.k_proj"
    save_file({f"{unused}.weight": torch.ones(32, 48)}, model.folder / "more.safetensors")
    path = model.folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"][f"{unused}.weight"] = "more.safetensors"
    path.write_text(json.dumps(index))
    model.add_adapter("a")
    extra = {f"base_model.model.{unused}.lora_{half}.weight": torch.ones(8, 8) for half in "AB"}
    model.copy_adapter("a", "older", lambda tensors: tensors | extra)
    Stack(model, "cpu").assert_matches_peft([("older", prompt(5), 2)])


def test_added_tokens_are_refused_where_they_would_have_no_per_layer_embeddings(models):
    model = models["small"]
    model.add_adapter("grown", targets=["lm_head"], vocab=VOCAB + 2)
    with pytest.raises(AdapterError, match="no per-layer embeddings"):
        Stack(model, "cpu").prepare("grown")


def config_with(model, folder, change, without=()):
    config = json.loads((model.folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without} | change))
    return load_model_config(folder)


def test_the_first_spelling_of_the_full_layers_sizes_means_the_same(models, tmp_path):
    first = {"global_head_dim": 16, "num_global_key_value_heads": 1}
    found = config_with(models["large"], tmp_path, first, without=["per_layer_config", "rope_parameters"])
    assert found == load_model_config(models["large"].folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enable_moe_block": True}, "num_experts"),
        ({"use_bidirectional_attention": "all"}, "an encoder"),
        ({"per_layer_config": {"1": {"sliding_window": 3}}}, "its own sliding_window"),
        ({"num_kv_shared_layers": 1}, "no earlier one of its kind"),
        ({"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ({"rope_parameters": {"rope_type": "default"}}, "no entry for sliding_attention"),
    ],
)
def test_what_would_be_served_wrongly_is_refused_by_name(models, tmp_path, change, message):
    with pytest.raises(ModelError, match=message):
        config_with(models["large"], tmp_path, change)
