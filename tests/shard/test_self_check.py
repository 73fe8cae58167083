"""The self-check stops a mutant of each Triton kernel, and passes sound rounding of a real model."""

import importlib
import importlib.util
import inspect
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard import self_check
from lorafleet_shard.errors import ModelError
from lorafleet_shard.models import describe
from lorafleet_shard.models.network import load
from lorafleet_shard.peers import Peers
from lorafleet_shard.runner import Runner
from lorafleet_shard.self_check import forward, synthetic
from tests.support.models import SMOL, TinyModel
from tests.support.rounding import RoundingBackend
from tests.support.stack import CAPACITY, Stack, make_device

pytestmark = [pytest.mark.interpreter, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


class Mutant(NamedTuple):
    module: str  # in `kernels.triton`
    old: str  # a piece of its source
    new: str
    stopped_in: str  # the part of the self-check that must find it, as the error words it


BASE = "a step of the base model"
LONG_ROW = "the decode of a long row"
LARGE = "a step without a graph"
MUTANTS = {
    "attend drops the carry between tiles": Mutant("attention", "acc * fade[:, None]", "acc * 0", BASE),
    "attend gives all splits the first's keys": Mutant("attention", "split = tl.load(item + 6)", "split = 0", BASE),
    "attend mixes up a prefill's splits": Mutant("attention", "offset * splits +", "offset +", BASE),
    "attend skips the rows past 16": Mutant(
        "attention", "if count == 0:", "if (count == 0) | ((count == 1) & (first > 16)):", "a step of many rows"
    ),
    "merge takes only the first split": Mutant("attention", "split < tl.load(line + 1)", "split < 1", BASE),
    "rope_and_store turns the wrong way": Mutant("pointwise", "- y * sin, y * cos +", "+ y * sin, y * cos -", BASE),
    "rope_and_store stores no values": Mutant("pointwise", "(head >= HEADS + KV_HEADS)", "(head < 0)", BASE),
    "add_norm divides by the padded width": Mutant("pointwise", "tl.sum(h * h) / N", "tl.sum(h * h) / WIDE", BASE),
    "activate swaps gate and up": Mutant(
        "pointwise", "activation(gate, GELU) * up", "activation(up, GELU) * gate", BASE
    ),
    "adjust drops the shift": Mutant("pointwise", "* gain + shift).to", "* gain).to", "a step with gains and shifts"),
    "shrink reads one rank block for all": Mutant(
        "lora", "first + block * COLUMNS + column", "first + column", LONG_ROW
    ),
    "expand reads one rank block for all": Mutant(
        "lora", "first + block * columns + column", "first + column", LONG_ROW
    ),
    "expand drops the base product": Mutant("lora", ".to(tl.float32) if ADD", ".to(tl.float32) * 0 if ADD", LARGE),
    "expand_activate takes gate's B for up's": Mutant("lora", "own, entry + 3,", "own, entry,", LARGE),
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """In half precision, where the check allows the most."""
    shape = {"hidden_size": 48, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = TinyModel(tmp_path_factory.mktemp("checked"), num_hidden_layers=1, **shape)
    return Stack(model, "interpreter", "float16", rows=20, context=176)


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
            monkeypatch.setattr(kernel, "run", getattr(mutant, name).run)


def test_the_self_check_passes_the_kernels_that_the_mutants_are_made_from(stack):
    self_check.run(stack.runner, stack.decoder)
    assert stack.runner.memory.pool.has_sites[synthetic.SLOT], "it did not reach its last adapter"


@pytest.mark.parametrize("name", MUTANTS)
def test_the_self_check_stops_a_mutant_and_names_the_way_past_it(stack, monkeypatch, tmp_path, name):
    module, old, new, stopped_in = MUTANTS[name]
    mutate(monkeypatch, tmp_path, module, old, new)
    for scenes in "LORA_SCENES", "EXTENDED_SCENES":  # leaving out the others only saves time
        monkeypatch.setattr(forward, scenes, [scene for scene in getattr(forward, scenes) if scene.name == stopped_in])
    with pytest.raises(ModelError, match=f"self-check failed.*{stopped_in}.*--self-check skip"):
        self_check.run(stack.runner, stack.decoder)


def real_runner(name, dtype, context, monkeypatch):
    """A real model on a back end that rounds where the Triton kernels do, since the interpreter lacks bfloat16."""

    def multiplier(weight, bias):  # as on a GPU, the sums are in float32
        weight = weight.float()
        return lambda x: F.linear(x.float(), weight, None if bias is None else bias.float()).to(x.dtype)

    folder = Path(snapshot_download(name, allow_patterns=["config.json", "*.safetensors"]))
    model = describe(folder)
    device = make_device("interpreter", model, dtype)
    network = load(model, folder, device, multiplier, Peers())
    runner = Runner(network, pb.Capacity(**CAPACITY | {"rows": 20, "context": context, "pages": 64}), device)
    runner._backend = RoundingBackend(network, runner.memory, monkeypatch)
    return runner, network


def test_the_self_check_passes_a_real_model_in_bfloat16_and_stops_one_fault_in_it(monkeypatch):
    runner, network = real_runner(SMOL, "bfloat16", 48, monkeypatch)
    with torch.inference_mode():
        forward.check_forward(runner, network, seed=0)
        runner._backend.visible_keys = 16
        with pytest.raises(ModelError, match="self-check failed"):
            forward.check_forward(runner, network, seed=0)
