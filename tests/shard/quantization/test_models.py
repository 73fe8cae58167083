"""Whole quantised models: their answers with adapters on top, their shards, and their memory."""

import json

import pytest
import torch
import transformers
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import save_file

from lorafleet_shard.config.quantization import QuantScheme
from lorafleet_shard.config.quantized_sizes import matmul_scratch
from lorafleet_shard.config.scratch.cpu import packing_bytes
from lorafleet_shard.config.sizes import shard_info, sizes
from lorafleet_shard.errors import AdapterError, ModelError
from lorafleet_shard.kernels.cpu import matmul as cpu
from lorafleet_shard.kernels.cpu.library import Kernel
from lorafleet_shard.models import load_model_config
from lorafleet_shard.models.checkpoint import Checkpoint
from lorafleet_shard.models.decoder import Decoder
from lorafleet_shard.models.linear import fused_matmul
from lorafleet_shard.platform.collectives import Collectives
from lorafleet_shard.quantization.formats import StoredTensors, quantize
from tests.shard.config.test_sizes import peak_bytes
from tests.shard.quantization.checkpoints import NAMES, dequantized, on_bitsandbytes, plain, stored_tensors, written
from tests.support.models import TinyModel, prompt
from tests.support.stack import GPU, Stack

CPU = torch.device("cpu")


def assert_serves(model, backend="cpu", quantize=""):
    model.add_adapter("lora", strength=0.2)
    model.add_adapter("dora", 4, use_dora=True, strength=0.2)
    requests = [(name, prompt(4 + i, i), 3) for i, name in enumerate([None, "lora", "dora"])]
    Stack(model, backend, quantize=quantize).assert_matches_peft(requests)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", GPU])
@pytest.mark.parametrize("name", NAMES)
def test_adapters_on_a_checkpoint_match_peft_on_the_weights_that_its_library_reads(tmp_path, name, backend):
    assert_serves(dequantized(written() / name, tmp_path), backend)


def test_fused_projections_in_different_formats_stay_right_when_a_steps_shape_repeats(tmp_path):
    """PyTorch joins their outputs, so a replay of the CPU's recorded launches would leave that out."""
    model = dequantized(written() / "awq-partly", tmp_path)
    Stack(model, "cpu").assert_matches_peft([(None, prompt(4), 6)])


@pytest.mark.parametrize("name", ["nf4", "nf4-double"])
def test_qlora_on_a_checkpoint_matches_peft_on_bitsandbytes(tmp_path, name):
    assert_serves(on_bitsandbytes(tmp_path, written() / name))


def test_dora_on_a_checkpoint_quantised_from_bfloat16_has_pefts_rounding(tmp_path):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": config, "dtype": torch.bfloat16, "device_map": "cpu"}
    source = TinyModel(tmp_path / "plain").folder
    folder = tmp_path / "nf4"
    transformers.AutoModelForCausalLM.from_pretrained(source, **options).save_pretrained(folder)
    model = on_bitsandbytes(tmp_path, folder)
    checkpoint = Checkpoint(folder, load_model_config(folder), CPU, torch.float32)
    found = checkpoint.tensor("model.layers.1.mlp.down_proj.weight")
    assert torch.equal(found, dequantize_module_weight(model.base.model.layers[1].mlp.down_proj).float())
    assert_serves(model)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("phi3", "cpu"),
        ("gemma2", "cpu"),
        pytest.param("qwen2", "interpreter", marks=pytest.mark.interpreter),
        pytest.param("qwen2", "gpu", marks=pytest.mark.gpu),
    ],
)
def test_qlora_on_a_base_quantised_while_loading_matches_peft_on_bitsandbytes(tmp_path, family, backend):
    folder = TinyModel(tmp_path / "plain", family, num_hidden_layers=1, head_dim=8, pad_token_id=None).folder
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = on_bitsandbytes(tmp_path, folder, quantization_config=config, attn_implementation="eager")
    assert_serves(model, backend, "bitsandbytes-nf4")


def test_a_qalora_adapter_is_refused_by_name(tmp_path):
    model = dequantized(written() / "gptq", tmp_path)
    model.add_adapter("lora")

    def pooled(tensors):
        return {key: value[:, ::16] if "lora_A" in key else value for key, value in tensors.items()}

    model.copy_adapter("lora", "qalora", pooled, use_qalora=True, qalora_group_size=16)
    with pytest.raises(AdapterError, match="switches on use_qalora"):
        Stack(model, "cpu").prepare("qalora")


def held_bytes(root):
    """Of all the tensors that this keeps alive, through attributes and closures."""
    storages = {}
    seen = set()
    waiting = [root]
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif isinstance(item, list | tuple):
            waiting += item
        elif not isinstance(item, Kernel):
            waiting += [cell.cell_contents for cell in getattr(item, "__closure__", None) or ()]
            waiting += [*getattr(item, "__dict__", {}).values(), *getattr(item, "args", ())]
    return sum(storages.values())


def as_given(weight, bias):
    """Keeps a matmul's weights in the form that a GPU multiplies."""
    return lambda x: (weight, bias)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("dummy", [False, True])
@pytest.mark.parametrize("name", ["awq-partly", "gptq-act-order", "gptq-mixed", "ct-mixed", "nf4-double", ""])
def test_each_shard_holds_the_bytes_that_plan_counts(name, dummy, shards):
    folder = written() / name if name else plain().folder
    for model in load_model_config(folder, "" if name else "fp8").split(shards):
        weights = Checkpoint(None if dummy else folder, model, CPU, torch.bfloat16)
        decoder = Decoder(model, weights, as_given, Collectives())
        real = held_bytes(decoder)
        counted = sizes(model, "bfloat16", "cpu", False).weights
        if "act-order" in name:  # the count must allow for any order of the columns
            assert 0.85 * counted < real <= counted
        else:
            assert real == counted
        in_panels = held_bytes(Decoder(model, weights, cpu.linear_method, Collectives()))
        assert real <= in_panels <= counted + packing_bytes(model, item=2)


@pytest.mark.parametrize("wrapper", ["language_model.model", "model.language_model"])  # before Transformers 4.52, since
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_gemma_3_that_sees_images_is_served_and_counted_with_the_modules_that_it_leaves_plain(tmp_path, wrapper):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape = {"text_config": {"head_dim": 8}, "vision_config": vision | {"image_size": 32}}
    source = TinyModel(tmp_path / "plain", "gemma3", **shape).folder
    folder = tmp_path / "nf4"
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, llm_int8_skip_modules=["lm_head", "model.language_model.layers.1.mlp"]
    )
    on_bitsandbytes(tmp_path / "plain/model", source, quantization_config=config).base.save_pretrained(folder)
    model = on_bitsandbytes(tmp_path, folder)
    path = folder / "config.json"
    path.write_text(path.read_text().replace("model.language_model", wrapper))
    assert_serves(model)
    model_config = load_model_config(folder)
    decoder = Decoder(model_config, Checkpoint(folder, model_config, CPU, torch.bfloat16), as_given, Collectives())
    assert held_bytes(decoder) == sizes(model_config, "bfloat16", "cuda", True).weights

    fields = json.loads(path.read_text())
    fields["text_config"]["quantization_config"] = fields.pop("quantization_config")  # Transformers looks there too
    path.write_text(json.dumps(fields))
    assert load_model_config(folder) == model_config


def test_a_70b_model_in_4_bits_is_planned_at_under_a_third_of_its_16_bits(tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = {"model_type": "llama", "num_hidden_layers": 80, "vocab_size": 32000} | shape
    (tmp_path / "config.json").write_text(json.dumps(config))
    whole, quantized = (
        sizes(load_model_config(tmp_path, flag), "bfloat16", "cuda", True) for flag in ("", "bitsandbytes-nf4")
    )
    assert 4.5 / 16 < quantized.weights / whole.weights < 0.29
    assert 256 << 20 <= quantized.scratch_fixed - whole.scratch_fixed < 384 << 20  # less than its largest matrix


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "group"), [("int4", 128), ("nf4", 64), ("fp8", 128), ("int8", 0)])
def test_the_scratch_formula_covers_a_matmul(kind, group, dtype):
    scheme = QuantScheme("dense", kind, group)
    columns = range(3, 1024)
    stored = StoredTensors("", {"weight": torch.ones(1200, 1024)}, (1200, 1024), CPU)
    weight = quantize(stored, scheme).quantized(range(1200), columns)
    matmul = fused_matmul([weight], None, cpu.linear_method, dtype)
    fixed, per_token = matmul_scratch(scheme, 1200, columns, 1024, dtype.itemsize, triton=False)
    for x in (torch.ones(tokens, len(columns), dtype=dtype) for tokens in (1, 512)):
        counted = fixed + len(x) * (per_token + 1200 * dtype.itemsize)
        assert counted / 3 < peak_bytes(lambda x=x: matmul(x)) <= counted


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        ("awq", {"version": "gemv"}, {}, "version 'gemv'"),
        ("awq", {"group_size": 16}, {}, "qzeros is torch.int32 of shape"),
        ("awq", {"quant_method": "gptq", "format": "gptq"}, {}, "qweight is torch.int32 of shape"),
        ("gptq", {}, {"model.layers.0.mlp.up_proj.bias": torch.ones(160)}, "does not use, such as .*up_proj.bias"),
        ("int8", {}, {"model.layers.1.mlp.up_proj.lora_A": torch.ones(1)}, "does not use, such as .*lora_A"),
        ("fp8-tensor", None, {}, "does not use"),
    ],
)
def test_a_checkpoint_that_its_config_does_not_describe_is_refused_before_loading(
    tmp_path, name, config, tensors, message
):
    whole = json.loads((written() / name / "config.json").read_text())
    whole["quantization_config"] = None if config is None else whole["quantization_config"] | config
    (tmp_path / "config.json").write_text(json.dumps(whole))
    save_file(stored_tensors(written() / name) | tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        Checkpoint(tmp_path, load_model_config(tmp_path), CPU, torch.float32)


def test_plan_refuses_a_format_with_no_weights_at_hand(tmp_path):
    config = json.loads((plain().folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "aqlm"}}))
    with pytest.raises(ModelError, match="quant_method 'aqlm'"):
        shard_info(load_model_config(tmp_path), "float32", "cpu", False, 1 << 30)


def test_quantising_while_loading_never_holds_the_unquantised_model(tmp_path, monkeypatch):
    monkeypatch.setattr("lorafleet_shard.quantization.formats.PIECE", 1 << 13)
    shape = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 10}
    model = load_model_config(TinyModel(tmp_path, **shape).folder, "bitsandbytes-nf4")
    weights = Checkpoint(tmp_path / "model", model, CPU, torch.bfloat16)
    peak = peak_bytes(lambda: Decoder(model, weights, cpu.linear_method, Collectives()))
    assert peak < sizes(load_model_config(tmp_path / "model"), "bfloat16", "cpu", False).weights / 2
