"""Reading a base model's files, and refusing those that would be served wrongly."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_model

from lorafleet_shard.errors import ModelError
from lorafleet_shard.models import load_model_config
from lorafleet_shard.models.checkpoint import Checkpoint
from tests.support.models import TinyModel, prompt
from tests.support.stack import Stack


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "model")


def load(folder):
    return Checkpoint(folder, load_model_config(folder), torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama9"}, "model_type 'llama9' is unknown"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type 'longrope'"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "an encoder"),
        ({"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}}, "an encoder"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "model_type 'mistral4'"),
        ({"model_type": "ministral3"}, "llama_4_scaling_beta"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 4}, "multiple of the KV heads"),
        ({"intermediate_size": 96}, r"gate_proj.weight has shape \(88, 48\)"),
        ({"attention_bias": True}, "q_proj.bias is missing"),
        ({"num_hidden_layers": 1}, "does not use, such as model.layers.1"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_a_model_that_would_be_served_wrongly_is_refused_by_name(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        load(folder)


def test_a_cut_off_or_missing_file_is_named(folder):
    first, *others = sorted(folder.glob("*.safetensors"))
    assert others, "the tiny model should be sharded"
    first.write_bytes(first.read_bytes()[:-10])
    with pytest.raises(ModelError, match=first.name):
        load(folder)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(ModelError, match="--load-format dummy"):
        load(folder)


def test_a_config_saved_on_windows_reads_the_same(tiny, folder):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_model_config(folder) == load_model_config(tiny.folder)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tied_table_may_be_stored_under_the_heads_name(tmp_path, family):
    """Which is the name that safetensors' own `save_model` keeps."""
    model = TinyModel(tmp_path, family, tie_word_embeddings=True)
    model.add_adapter("dora", targets=["embed_tokens", "q_proj"], use_dora=True)
    for path in model.folder.glob("model*.safetensors*"):
        path.unlink()
    path = model.folder / "model.safetensors"
    save_model(model.base, path)
    assert "model.embed_tokens.weight" not in load_file(path)
    Stack(model, "cpu").assert_matches_peft([(name, prompt(5), 2) for name in (None, "dora")])
