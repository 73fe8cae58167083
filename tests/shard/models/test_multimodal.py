"""The text of models that also take images, with adapters that PEFT made on the whole model."""

import pytest
from safetensors.torch import load_file

from lorafleet_shard.errors import AdapterError
from tests.support.models import MINISTRAL_ROPE, VOCAB, TinyModel, prompt
from tests.support.stack import Stack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PIXTRAL = TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
THREE_AXES = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [2, 2, 2], "mrope_interleaved": True}
MODELS = {
    "gemma3": {
        "family": "gemma3",
        "text_config": {"head_dim": 12, "query_pre_attn_scalar": 7, "sliding_window": 11, "sliding_window_pattern": 2},
        "vision_config": TOWER | {"image_size": 32, "vision_use_head": False},
    },
    "qwen3_vl": {
        "family": "qwen3_vl",
        "text_config": {"head_dim": 12, "rope_parameters": THREE_AXES},
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    },
    "mistral_small": {
        "family": "mistral3",
        "text_config": {"model_type": "mistral", "sliding_window": None},
        "vision_config": PIXTRAL,
        "tie_word_embeddings": False,
    },
    "ministral": {
        "family": "mistral3",
        "text_config": {"model_type": "ministral3", "head_dim": 12, "rope_parameters": MINISTRAL_ROPE},
        "vision_config": PIXTRAL,
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_adapters_match_peft_and_their_tensors_for_the_tower_are_left_out(tmp_path, name):
    model = TinyModel(tmp_path, **MODELS[name])
    saved = load_file(model.add_adapter("all", targets="all-linear") / "adapter_model.safetensors")
    assert any("language_model" not in key for key in saved)
    model.add_adapter("tables", targets=["o_proj", "lm_head"], modules_to_save=["model.language_model.norm"])
    model.add_adapter("resized", targets=["q_proj"], vocab=VOCAB + 3)
    Stack(model, "cpu").assert_matches_peft([(name, prompt(20), 3) for name in ("all", "tables", "resized", None)])


def test_an_adapter_of_the_tower_alone_is_refused(tmp_path):
    model = TinyModel(tmp_path, **MODELS["qwen3_vl"])
    model.add_adapter("eyes", targets=["qkv"])
    with pytest.raises(AdapterError, match="only how the model sees images"):
        Stack(model, "cpu").prepare("eyes")
