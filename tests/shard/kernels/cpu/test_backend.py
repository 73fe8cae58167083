"""Whole steps on the CPU's kernels, in the shapes that their tiles, jobs and graphs find hardest."""

import pytest
import torch

from lorafleet_shard.kernels import LinearOutput
from lorafleet_shard.kernels.cpu import library
from lorafleet_shard.kernels.cpu.thread_pool import ThreadPool
from tests.support.models import TinyModel, prompt
from tests.support.stack import Stack

# No size is a multiple of a vector. The window is longer than a chunk of keys, and starts inside a block.
AWKWARD = {
    "family": "gemma2",
    "hidden_size": 70,
    "intermediate_size": 75,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "head_dim": 38,
    "sliding_window": 270,
    "attn_logit_softcapping": 2.0,
    "attention_bias": True,
}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    model = TinyModel(tmp_path_factory.mktemp("awkward"), **AWKWARD)
    model.add_three_adapters()
    model.add_adapter("dora", 5, use_dora=True)
    return model


@pytest.mark.usefixtures("three_threads")
def test_odd_sizes_on_several_threads_match_peft(awkward):
    stack = Stack(awkward, "cpu", context=512, prefill_tokens=150)
    torch.set_num_threads(3)  # the loader, which is in this process too, has lowered it
    lengths = [400, 1, 2, 3, 5, 8, 13, 17, 49, 7, 4, 6]
    names = ["a", "b", "c", "dora", None]
    stack.assert_matches_peft([(names[i % 5], prompt(length, i), 2 + i % 5) for i, length in enumerate(lengths)])


@pytest.mark.parametrize("gelu", [False, True])
def test_activations_are_as_exact_as_float32_and_keep_nan(tiny, awkward, gelu):
    kernels = Stack(awkward if gelu else tiny, "cpu").runner._backend._kernels
    gate = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-1e4, 1e4, torch.nan])])[None]
    found = kernels.activate(LinearOutput(torch.cat([gate, torch.ones_like(gate)], 1)))
    function = torch.nn.GELU("tanh") if gelu else torch.nn.SiLU()
    torch.testing.assert_close(found, function(gate.double()).float(), rtol=3e-7, atol=1e-7, equal_nan=True)


def test_a_decode_step_of_a_known_shape_launches_only_the_head_from_python(tiny, monkeypatch):
    stack = Stack(tiny, "cpu")
    stack.generate([("a", prompt(5), 3), ("b", prompt(6), 3)])
    stack.generate([("c", prompt(2), 1)])
    launched = []
    launch = ThreadPool.launch

    def note_and_launch(thread_pool, kernel, *arguments):
        launched.append(kernel.name)
        return launch(thread_pool, kernel, *arguments)

    monkeypatch.setattr(ThreadPool, "launch", note_and_launch)
    stack.steps.clear()
    # Other adapters, tokens and blocks, in the same shapes.
    stack.assert_matches_peft([("c", prompt(5, 1), 20), ("a", prompt(6, 2), 20)])
    assert launched == ["matmul.matmul" for step in stack.steps if step.rows]


def test_graphs_that_were_dropped_are_recorded_again(tiny, monkeypatch):
    monkeypatch.setattr("lorafleet_shard.kernels.cpu.backend.KEPT_GRAPHS", 2)
    stack = Stack(tiny, "cpu")
    for seed in range(2):
        stack.assert_matches_peft([(name, prompt(3, seed), 3 * i + 3) for i, name in enumerate(["a", None, "b", "c"])])
    assert len(stack.runner._backend._graphs) == 2


def test_no_kernel_is_loaded_once_the_back_end_is_made(awkward, monkeypatch):
    library.load.cache_clear()
    stack = Stack(awkward, "cpu")
    monkeypatch.setattr(library, "_fetch", lambda name, dtype: pytest.fail(f"{name} was loaded while serving"))
    stack.assert_matches_peft([(name, prompt(50), 3) for name in ("a", "dora", None)])
