"""The self-check stops a mutant of each Triton kernel, and passes sound rounding of a real model."""

import importlib
import importlib.util
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.scratch.triton import OVERLAP_TOKENS
from lorafleet_shard.errors import ModelError
from lorafleet_shard.kernels.sampling import TorchSamplingKernel
from lorafleet_shard.models import load_model_config
from lorafleet_shard.models.interface import load_model
from lorafleet_shard.platform.collectives import Collectives
from lorafleet_shard.runner.model_runner import ModelRunner
from lorafleet_shard.warmup import self_check
from lorafleet_shard.warmup.self_check import forward, synthetic
from tests.shard.warmup.mutants import MANY_ROWS, MUTANTS, RECURRENT_MUTANTS, SAMPLING, TABLES
from tests.support.models import SMOL, TinyModel
from tests.support.rounding import RoundingBackend
from tests.support.sampling import triton_noise
from tests.support.stack import CAPACITY, Stack, make_device

pytestmark = [pytest.mark.interpreter, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """In half precision, where the check allows the most."""
    shape = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = TinyModel(tmp_path_factory.mktemp("checked"), num_hidden_layers=1, **shape)
    return Stack(model, "interpreter", "float16", rows=20, context=176)


@pytest.fixture(scope="module")
def recurrent_stack(tmp_path_factory):
    """Qwen3.5, also in half precision."""
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    shape |= {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
    shape |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "full_attention_interval": 2}
    model = TinyModel(tmp_path_factory.mktemp("recurrent"), "qwen3_5_text", **shape)
    return Stack(model, "interpreter", "float16", rows=3, prefill_tokens=4, context=16)


def mutate(monkeypatch, folder, module, old, new):
    """Makes each kernel of the module run from a changed copy of its source."""
    from triton.runtime.interpreter import InterpretedFunction

    original = importlib.import_module(f"lorafleet_shard.kernels.triton.{module}")
    source = inspect.getsource(original)
    assert source.count(old) == 1, "the kernel has changed, so this mutant must too"
    path = folder / "mutant.py"
    path.write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location("mutant", path)
    mutant = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(mutant)
    for name, kernel in vars(original).items():
        if isinstance(kernel, InterpretedFunction) and kernel.fn.__module__ == original.__name__:
            monkeypatch.setattr(kernel, "rewrite", getattr(mutant, name).rewrite)


def leave_out_other_parts(monkeypatch, part):
    """Leaves only the part of the self-check that must find a mutant, which saves time."""
    if part != TABLES:
        monkeypatch.setattr(self_check, "check_embed_and_head", lambda *_: None)
    if part == SAMPLING:
        monkeypatch.setattr(self_check, "check_forward", lambda *_: None)
    for scenarios in "LORA_SCENARIOS", "AFFINE_SCENARIOS":
        kept = [scenario for scenario in getattr(forward, scenarios) if scenario.name == part]
        monkeypatch.setattr(forward, scenarios, kept)


def test_the_self_check_passes_the_kernels_that_the_mutants_are_made_from(stack):
    self_check.run(stack.runner, stack.decoder)
    assert stack.runner.workspace.pool.has_affines[synthetic.SLOT], "it did not reach its last adapter"


@pytest.mark.parametrize("name", MUTANTS)
def test_the_self_check_stops_a_mutant_and_names_the_way_past_it(stack, monkeypatch, tmp_path, name):
    module, old, new, stopped_in = MUTANTS[name]
    mutate(monkeypatch, tmp_path, module, old, new)
    leave_out_other_parts(monkeypatch, stopped_in)
    with pytest.raises(ModelError, match=f"self-check failed.*{stopped_in}.*--self-check skip"):
        self_check.run(stack.runner, stack.decoder)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENT_MUTANTS)
def test_the_self_check_stops_a_mutant_of_a_recurrent_model(recurrent_stack, monkeypatch, tmp_path, name):
    module, old, new, stopped_in = RECURRENT_MUTANTS[name]
    mutate(monkeypatch, tmp_path, module, old, new)
    leave_out_other_parts(monkeypatch, stopped_in)
    with pytest.raises(ModelError, match=f"self-check failed.*{stopped_in}"):
        self_check.run(recurrent_stack.runner, recurrent_stack.decoder)


@pytest.mark.slow
def test_the_self_check_passes_the_kernels_of_a_recurrent_model(recurrent_stack, monkeypatch):
    leave_out_other_parts(monkeypatch, MANY_ROWS)
    self_check.run(recurrent_stack.runner, recurrent_stack.decoder)


def test_the_self_check_has_a_step_for_the_large_graphs_where_the_capacity_allows_one(tiny, monkeypatch):
    stack = Stack(tiny, "interpreter", "float16", prefill_tokens=1024)
    backend = RoundingBackend(stack.decoder, stack.runner.workspace, monkeypatch)
    stack.runner._backend = backend
    forward.check_forward(stack.runner, stack.decoder, seed=0)
    assert backend.largest_step > OVERLAP_TOKENS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_self_checks_sampled_tokens_survive_rounding_and_depend_on_each_filter(dtype):
    from lorafleet_shard.warmup.self_check.sampling import make_inputs

    def sample(logits, **changes):
        return TorchSamplingKernel(triton_noise).sample(logits, metadata._replace(**changes)).tokens

    logits, metadata = make_inputs(dtype)
    tokens = sample(logits)
    generator = torch.Generator().manual_seed(0)
    for _ in range(10):
        assert torch.equal(sample(logits + 1e-3 * torch.randn(logits.shape, generator=generator)), tokens)
    for name, off in ("top_k", 0), ("top_p", 1), ("min_p", 0), ("typical_p", 0):
        assert not torch.equal(sample(logits, **{name: np.full_like(getattr(metadata, name), off)}), tokens), name
    assert (tokens != logits.argmax(1)).tolist() == (metadata.temperature > 0).tolist()


def real_runner(name, dtype, context, monkeypatch):
    """A real model on a back end that rounds where the Triton kernels do, since the interpreter lacks bfloat16."""

    def linear_method(weight, bias):  # as on a GPU, the sums are in float32
        weight = weight.float()
        return lambda x: F.linear(x.float(), weight, None if bias is None else bias.float()).to(x.dtype)

    folder = Path(snapshot_download(name, allow_patterns=["config.json", "*.safetensors"]))
    model_config = load_model_config(folder)
    device = make_device("interpreter", model_config, dtype)
    model = load_model(model_config, folder, device, linear_method, Collectives())
    runner = ModelRunner(model, pb.Capacity(**CAPACITY | {"rows": 20, "context": context, "pages": 64}), device)
    runner._backend = RoundingBackend(model, runner.workspace, monkeypatch)
    return runner, model


@pytest.mark.slow
def test_the_self_check_passes_a_real_model_in_bfloat16_and_stops_one_fault_in_it(monkeypatch):
    runner, model = real_runner(SMOL, "bfloat16", 48, monkeypatch)
    with torch.inference_mode():
        forward.check_forward(runner, model, seed=0)
        runner._backend.visible_keys = 16
        with pytest.raises(ModelError, match="self-check failed"):
            forward.check_forward(runner, model, seed=0)
