"""Users store `name@digest`, so an adapter's digest must never change. The values here are those of commit a799811."""

import json

import pytest
import torch
from google.protobuf.json_format import MessageToJson
from safetensors.torch import save_file

from lorafleet_proto import BLEND_PREFIX
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.loader.service import Loader
from tests.support.models import TinyModel

HIDDEN = 48
VOCAB = 320
Q = "model.layers.0.self_attn.q_proj"
DOWN = "model.layers.1.mlp.down_proj"
LORA = {
    f"{Q}.lora_A.weight": (4, HIDDEN),
    f"{Q}.lora_B.weight": (HIDDEN, 4),
    f"{DOWN}.lora_A.weight": (4, 88),
    f"{DOWN}.lora_B.weight": (HIDDEN, 4),
}
MAGNITUDES = {f"{Q}.lora_magnitude_vector": (HIDDEN,), f"{DOWN}.lora_magnitude_vector": (HIDDEN,)}
SAVES_TABLES = {"modules_to_save": ["embed_tokens", "lm_head"]}
TOKENIZER_FILES = {
    "added_tokens.json": json.dumps({"<tool>": VOCAB}),
    "tokenizer_config.json": json.dumps({"added_tokens_decoder": {VOCAB + 1: {"content": "<stop>", "special": True}}}),
    "chat_template.jinja": "{{ messages[0].content }}<tool>",
}


def write_adapter(folder, shapes, files=None, dtype=torch.float32, **config):
    """The weights come from integer arithmetic, so they do not depend on a version of PyTorch or PEFT."""
    folder.mkdir()
    tensors = {}
    for seed, (key, shape) in enumerate(shapes.items()):
        integers = (37 * torch.arange(torch.Size(shape).numel()) + 11 * seed) % 101 - 50
        tensors[f"base_model.model.{key}"] = (integers / 64).view(shape).to(dtype)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    for name, text in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def tables(vocab):
    return {"model.embed_tokens.weight": (vocab, HIDDEN), "lm_head.weight": (vocab, HIDDEN)}


def blend(**fields):
    return BLEND_PREFIX + MessageToJson(pb.Blend(names=["lora", "rslora"], weights=[0.75, -0.5], **fields))


def make_loader(model, root):
    launch = pb.Launch(
        model_dir=str(model.folder),
        adapter_dirs=[str(model.adapters)],
        cache_dir=str(root / "cache"),
        dtype="float32",
        shards=1,
        neighbours=[0],
    )
    return Loader(launch)


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    root = tmp_path_factory.mktemp("digests")
    model = TinyModel(root)
    write_adapter(model.adapters / "lora", LORA)
    write_adapter(model.adapters / "tool-template", LORA, {"additional_chat_templates/tool_use.jinja": "{{ tools }}"})
    write_adapter(model.adapters / "no-start-token", LORA, {"tokenizer.json": '{"post_processor": null}'})
    write_adapter(model.adapters / "rslora", LORA, dtype=torch.bfloat16, use_rslora=True, alpha_pattern={"q_proj": 3})
    write_adapter(model.adapters / "dora", LORA | MAGNITUDES, use_dora=True)
    write_adapter(model.adapters / "activated", LORA, alora_invocation_tokens=[5, 6])
    write_adapter(model.adapters / "saved-embeddings", LORA | tables(VOCAB), **SAVES_TABLES)
    write_adapter(model.adapters / "added-tokens", LORA | tables(VOCAB + 2), TOKENIZER_FILES, **SAVES_TABLES)
    trained_rows = {"model.embed_tokens.token_adapter.trainable_tokens_delta": (2, HIDDEN)}
    write_adapter(model.adapters / "trained-tokens", LORA | trained_rows, trainable_token_indices=[9, 7])
    return make_loader(model, root)


def digest(loader, name):
    return loader.prepare(pb.PrepareRequest(name=name, max_pages=1024)).digest


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lora", "e9c5a0cf06bf329e9c30875f5b62655d470b3965ae652d6dc8187190beb83780"),
        ("tool-template", "e9c5a0cf06bf329e9c30875f5b62655d470b3965ae652d6dc8187190beb83780"),
        ("no-start-token", "e9c5a0cf06bf329e9c30875f5b62655d470b3965ae652d6dc8187190beb83780"),
        ("rslora", "a84591b143e296b4dbf69596254f9f4fbb2de12dc01048d294b219f30a3855b4"),
        ("dora", "52fba6e8c2fd4eff6e68a7bd931f19dda16388a83ae99babbbafb301daf3bb88"),
        ("activated", "70fde9d53cbbe37cab3c82b4d5c52f9afb5dfc9445466055eeae3a6aaef727d8"),
        ("saved-embeddings", "d2a392f01bfb633034599d83d41768e514a2d71621ad078e88a2a9c2b20678df"),
        ("added-tokens", "f7bbdcb5e71a69e3d2a5fa5c8426426a1b7145ca18324be2cb50242aa7c4a15e"),
        ("trained-tokens", "1567bb0a785df2dab26e3e81f2f3ecade3db74209cf37b56b46f5c0b58826988"),
    ],
)
def test_an_adapter_keeps_the_digest_that_it_was_released_with(loader, name, expected):
    assert digest(loader, name) == expected


@pytest.mark.parametrize(
    ("strategy", "density", "expected"),
    [
        ("sum", 1, "95d24f8ac8dae9a7c7bb2576e7a0f6fc3ccde5c9c20acf26cb6c35ee68986963"),
        ("dare_ties", 0.5, "46bcf68e69daad16145b3c55a236cb6ab2768d3d8fee357016dadf3de257642f"),
    ],
)
def test_a_blend_keeps_the_digest_that_it_was_released_with(loader, strategy, density, expected):
    assert digest(loader, blend(strategy=strategy, density=density)) == expected


@pytest.mark.parametrize(
    ("family", "alone", "merged"),
    [
        (
            "mixtral",
            "c6ad85a6068217763e4a07fab60619204327cfbac9fb5307c3eba2283ee9b960",
            "7d1052cc36d92dc4024c624a94160ce2b5998ec88017918804a501ab0f55bf65",
        ),
        (
            "qwen3_moe",
            "968ba044eebbb6fc948180385d4506bf7dce44dc777ba3bcfaca97919af39b93",
            "c7384e0989f994bf72015615a780d8aff2832b6623dd360769bd5a9830df40c4",
        ),
    ],
)
def test_digests_do_not_change_when_a_family_moves_into_the_fused_decoder(tmp_path, family, alone, merged):
    """These are from when the two ran in their Transformers classes."""
    sizes = {"num_local_experts": 8, "head_dim": 8, "moe_intermediate_size": 20, "mlp_only_layers": [1]}
    model = TinyModel(tmp_path, family, **sizes)
    shapes = {}
    for module, outputs in (
        (Q, HIDDEN),
        ("model.layers.1.self_attn.v_proj", 16),
        ("model.layers.1.self_attn.o_proj", 48),
    ):
        shapes |= {f"{module}.lora_A.weight": (4, HIDDEN), f"{module}.lora_B.weight": (outputs, 4)}
    if family == "qwen3_moe":
        shapes |= LORA
    targets = ["q_proj", "v_proj", "o_proj", "down_proj"]
    write_adapter(model.adapters / "lora", shapes, target_modules=targets, alpha_pattern={"v_proj": 3, "o_proj": 5})
    write_adapter(model.adapters / "rslora", shapes, target_modules=targets, use_rslora=True)
    loader = make_loader(model, tmp_path)
    assert digest(loader, "lora") == alone
    assert digest(loader, blend(strategy="dare_ties", density=0.5)) == merged
