"""The text of models that also take images, with adapters that PEFT made on the whole model."""

import pytest
import torch
from safetensors.torch import load_file

from lorafleet.cli.peft_reference import load_reference
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.errors import AdapterError
from tests.support.models import ALL, MINISTRAL_ROPE, VOCAB, TinyModel, prompt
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
    in_tower = [key for key in saved if "language_model" not in key]
    model.add_adapter("tables", targets=["o_proj", "lm_head"], modules_to_save=["model.language_model.norm"])
    model.add_adapter("resized", targets=["q_proj"], vocab=VOCAB + 3)
    stack = Stack(model, "cpu")
    stack.assert_matches_peft([(name, prompt(20), 3) for name in ("all", "tables", "resized", None)])
    assert stack.loader.prepare(pb.PrepareRequest(name="all", max_pages=1024)).unused_tensors == len(in_tower) > 0


@pytest.mark.parametrize("quantize", ["", "fp8"])
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "ministral"])
def test_check_judges_an_adapter_in_the_class_that_it_was_made_on(tmp_path, name, quantize):
    model = TinyModel(tmp_path, **MODELS[name])
    model.add_adapter("whole")

    def of_the_text_model(tensors):
        return {key.replace(".language_model", ""): value for key, value in tensors.items() if "language_model" in key}

    model.copy_adapter("whole", "text", of_the_text_model, target_modules=ALL)
    stack = Stack(model, "cpu", quantize=quantize)
    for adapter in ["whole"] if name == "qwen3_vl" else ["whole", "text"]:  # Qwen3-VL has no class for text alone
        [answer] = stack.generate([(adapter, prompt(9), 1)])
        reference = load_reference(model.folder, stack.decoder.config, model.adapters / adapter, VOCAB)
        expected = reference(input_ids=torch.tensor([answer.prompt])).logits[0, -1].log_softmax(0)
        assert answer.logprobs == pytest.approx(expected[answer.tokens].tolist(), abs=1e-3)


def test_an_adapter_of_the_tower_alone_is_refused(tmp_path):
    model = TinyModel(tmp_path, **MODELS["qwen3_vl"])
    model.add_adapter("eyes", targets=["qkv"])
    with pytest.raises(AdapterError, match="only how the model sees images"):
        Stack(model, "cpu").prepare("eyes")
