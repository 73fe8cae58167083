"""Experts in each form of checkpoint, quantised or not, and the memory that they take."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lorafleet.cli.peft_reference import load_reference
from lorafleet_router.config import Settings
from lorafleet_router.executor.budget import make_budget
from lorafleet_shard.config.sizes import shard_info, sizes
from lorafleet_shard.errors import ModelError
from lorafleet_shard.models import load_model_config
from lorafleet_shard.models.checkpoint import Checkpoint
from lorafleet_shard.models.decoder import Decoder
from lorafleet_shard.platform.collectives import Collectives
from lorafleet_shard.quantization.weight import QuantizedWeight
from lorafleet_shard.warmup import probe
from tests.shard.config.test_sizes import peak_bytes
from tests.shard.quantization.checkpoints import stored_tensors
from tests.support.experts import FAMILIES, STACKS
from tests.support.models import VOCAB, Model, TinyModel, prompt
from tests.support.stack import SLOW_BACKENDS, Stack
from tests.support.threaded_shards import assert_shards_agree

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
CPU = torch.device("cpu")
REQUESTS = [("a", prompt(12), 3), (None, prompt(5, seed=1), 3)]


def write_checkpoint(folder, tensors, source, **config):
    folder.mkdir()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """A checkpoint of random blocks. Its reference has the weights that Transformers reads from them."""
    root = tmp_path_factory.mktemp("mxfp4")
    model = TinyModel(root, "gpt_oss", **FAMILIES["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96})
    tensors = stored_tensors(model.folder)
    for name, weight in model.base.named_parameters():
        if name.endswith(tuple(STACKS)):
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    model.folder = write_checkpoint(
        root / "packed", tensors, model.folder, quantization_config={"quant_method": "mxfp4"}
    )
    model.add_adapter("a", 4, ["q_proj"], target_parameters=STACKS)
    return model


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
def test_an_mxfp4_checkpoint_matches_peft_on_the_weights_that_transformers_reads(mxfp4, backend):
    Stack(mxfp4, backend).assert_matches_peft(REQUESTS)


def test_lorafleet_check_judges_with_the_same_weights(mxfp4):
    reference = load_reference(mxfp4.folder, load_model_config(mxfp4.folder), mxfp4.adapters / "a", VOCAB)
    found = reference(input_ids=torch.tensor([prompt(6)])).logits[0, -1:].log_softmax(1)
    torch.testing.assert_close(found, mxfp4.logprobs("a", prompt(6), [0]), atol=1e-4, rtol=0)


def test_shards_may_cut_through_mxfp4_blocks(mxfp4, tmp_path):
    assert_shards_agree(mxfp4, "a", tmp_path)


def test_mxfp4_stays_packed_and_the_budget_counts_what_a_shard_loads(mxfp4):
    for config in load_model_config(mxfp4.folder).split(2):
        loaded = []

        def keep(weight, bias, loaded=loaded):
            loaded.extend(vars(weight.compacted()).values() if isinstance(weight, QuantizedWeight) else [weight])
            loaded.append(bias)

        decoder = Decoder(config, Checkpoint(mxfp4.folder, config, CPU, torch.float32), keep, Collectives())
        matrices = sum(tensor.nbytes for tensor in loaded if isinstance(tensor, torch.Tensor))
        norms_and_sinks = 4 * (5 * 64 + 2 * 3)
        assert sizes(config, "float32", "cuda", True).weights == matrices + decoder.embedding.nbytes + norms_and_sinks
        assert loaded.count("mxfp4") == 4


@pytest.mark.parametrize("backend", SLOW_BACKENDS)
@pytest.mark.parametrize("quantize", ["bitsandbytes-nf4", pytest.param("bitsandbytes", marks=pytest.mark.slow)])
def test_quantize_applies_to_the_experts(tmp_path, quantize, backend):
    folder = TinyModel(tmp_path / "plain", "qwen3_moe", **FAMILIES["qwen3_moe"]).folder
    checkpoint = Checkpoint(folder, load_model_config(folder, quantize), CPU, torch.float32)
    original = stored_tensors(folder)
    rounded = {name: checkpoint.tensor(name, exact=True) for name in original}
    assert not any(torch.equal(rounded[name], original[name]) for name in original if ".experts." in name)
    reference = write_checkpoint(tmp_path / "rounded", rounded, folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(reference, experts_implementation="eager")
    model = Model(tmp_path, folder, base)
    model.add_adapter("a", strength=0.2)
    Stack(model, backend, quantize=quantize).assert_matches_peft(REQUESTS)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_checkpoint_may_have_its_experts_stacked(tmp_path, transposed):
    model = TinyModel(tmp_path, "mixtral", **FAMILIES["mixtral"])
    tensors = {name: own.mT if transposed and own.ndim == 3 else own for name, own in model.base.state_dict().items()}
    model.folder = write_checkpoint(tmp_path / "stacked", tensors, model.folder)
    Stack(model, "cpu").assert_matches_peft(REQUESTS[1:])


def test_a_rule_that_skips_the_router_leaves_the_experts_quantised_in_the_budget(tmp_path):
    folder = TinyModel(tmp_path, "mixtral", **FAMILIES["mixtral"]).folder
    counted = []
    for skipped in [], ["gate"]:
        awq = {"quant_method": "awq", "group_size": 8, "modules_to_not_convert": skipped}
        config = load_model_config(write_checkpoint(tmp_path / str(len(skipped)), {}, folder, quantization_config=awq))
        counted.append(sizes(config, "float16", "cuda", True).weights)
    assert counted[0] == counted[1]


@pytest.mark.slow
def test_the_scratch_formula_covers_warm_up_with_wide_experts(tmp_path):
    shape = {"hidden_size": 384, "num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 256}
    model = TinyModel(tmp_path, "qwen3_moe", **shape)
    info = shard_info(load_model_config(model.folder), "float32", "cpu", False, 1 << 40)
    budget = make_budget(Settings("", memory_limit=400 << 20, max_batch_size=32, max_batch_prefill_tokens=512), info)
    stack = Stack(model, "cpu", **{field.name: value for field, value in budget.capacity.ListFields()})
    assert budget.weights == sum(weight.nbytes for weight in model.base.parameters())
    assert budget.scratch / 4 < peak_bytes(lambda: probe.warm_up(stack.runner)) <= budget.scratch


def test_a_missing_expert_and_impossible_routing_are_refused_by_name(tmp_path):
    folder = TinyModel(tmp_path, "mixtral", **FAMILIES["mixtral"]).folder
    tensors = {name: tensor for name, tensor in stored_tensors(folder).items() if "experts.2.w2" not in name}
    lacking = write_checkpoint(tmp_path / "lacking", tensors, folder)
    with pytest.raises(ModelError, match=r"experts\.2\.down_proj\.weight is missing"):
        Checkpoint(lacking, load_model_config(lacking), CPU, torch.float32)
    with pytest.raises(ModelError, match=r"num_experts_per_tok in config\.json is 4, but a layer has only 3"):
        load_model_config(write_checkpoint(tmp_path / "greedy", tensors, folder, num_experts_per_tok=4))
