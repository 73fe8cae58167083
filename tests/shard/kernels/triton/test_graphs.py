"""What a captured graph sees: only the buffers and the arguments that were there at capture."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lorafleet_shard.errors import ModelError
from lorafleet_shard.kernels import OutputSelection
from lorafleet_shard.platform.device import Device
from lorafleet_shard.warmup import self_check
from lorafleet_shard.warmup.self_check import forward
from tests.support.models import TinyModel, prompt
from tests.support.stack import SLOW_TRITON, TRITON, Stack

# The stand-in launches nothing while it records, which leaves whatever was in memory in the padding.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph. A replay repeats the recorded calls on the recorded tensors, and nothing else."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "the host read a value from the device"
        out = operator(*args, **kwargs or {})
        if operator._schema.is_mutable:
            self.calls.append(lambda: operator(*args, **kwargs or {}))
        elif not operator.is_view and "empty" not in str(operator):
            self.calls.append(lambda: out.copy_(operator(*args, **kwargs or {})))
        return out

    def replay(self):
        for call in self.calls:
            call()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One layer with one head, so that a step takes few programs."""
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = TinyModel(tmp_path_factory.mktemp("graphs"), num_hidden_layers=1, **shape)
    model.add_three_adapters()
    return model


@pytest.fixture
def frozen_capture(backend, monkeypatch):
    """Without a GPU, makes each captured graph a Recording."""
    if backend == "gpu":
        return
    from triton.runtime.interpreter import InterpretedFunction

    launch = InterpretedFunction.run

    def capture(device, work):
        recording = Recording()

        def record(kernel, *args, **kwargs):  # like a real capture, this launches nothing
            with _disable_current_modes():
                recording.calls.append(lambda: launch(kernel, *args, **kwargs))

        with monkeypatch.context() as patch, recording:
            patch.setattr(InterpretedFunction, "run", record)
            work()
        return recording.replay

    monkeypatch.setattr(Device, "capture", capture)


@pytest.mark.parametrize("backend", SLOW_TRITON)
def test_graphs_captured_with_no_adapter_serve_200_decode_steps(model, backend, frozen_capture):
    graphs = Stack(model, backend)
    eager = Stack(model, "cpu")
    for requests in (
        [("a", prompt(3), 92)],
        [("b", prompt(5), 92)],
        [("a", prompt(2), 21), (None, prompt(4), 8), ("c", prompt(3), 12)],  # three rows, padded to four
    ):
        for found, expected in zip(graphs.generate(requests), eager.generate(requests), strict=True):
            assert found.tokens == expected.tokens
            assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
            model.assert_matches(found.adapter, found.prompt, found.tokens, found.logprobs)
    decode_steps = [step for step in graphs.steps if set(step.counts) == {1}]
    assert len(decode_steps) >= 200


@pytest.mark.parametrize("backend", TRITON)
def test_large_graphs_run_lora_without_overlap_and_finish_only_the_sampled_tokens(
    model, backend, frozen_capture, monkeypatch
):
    monkeypatch.setattr("lorafleet_shard.kernels.triton.backend.GRAPH_SIZES", (4, 8, 16))
    monkeypatch.setattr("lorafleet_shard.kernels.triton.backend.OVERLAP_TOKENS", 4)
    monkeypatch.setattr("lorafleet_shard.kernels.triton.backend.TritonBackend._run_eagerly", None)
    stack = Stack(model, backend, rows=3, prefill_tokens=12)
    stack.assert_matches_peft([("a", prompt(3), 3), (None, prompt(4), 2), ("c", prompt(5), 2)])
    stack.assert_matches_peft([("a", prompt(18, seed=1), 1)])  # a chunk that samples nothing, then a smaller graph
    assert {sum(step.counts) > 8 for step in stack.steps if sum(step.counts) > 4} == {True, False}
    assert any(sum(step.counts) > 4 and not any(step.samples) for step in stack.steps)


@pytest.mark.parametrize("backend", SLOW_TRITON)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_self_check_passes_sound_kernels(tmp_path, backend, dtype, frozen_capture):
    stack = Stack(TinyModel(tmp_path, "qwen3", head_dim=16, num_hidden_layers=1), backend, dtype)
    self_check.run(stack.runner, stack.decoder)
    assert stack.runner.workspace.pool.module_table[1, :7, 2].all(), "its adapter did not cover a whole layer"


@pytest.mark.parametrize("backend", TRITON)
def test_the_self_check_stops_a_graph_that_drops_the_adapter_in_decode(tiny, backend):
    from lorafleet_shard.kernels.triton.backend import Shape, Variant

    stack = Stack(tiny, backend)
    graphs = stack.runner._backend._graphs
    decode = Shape(2, prefills=False)
    graphs[decode, Variant.LORA] = graphs[decode, Variant.BASE]
    with pytest.raises(ModelError, match=r"self-check failed.*with an adapter"):
        self_check.run(stack.runner, stack.decoder)


@pytest.mark.parametrize("backend", TRITON)
def test_the_self_check_stops_a_last_layer_that_finishes_the_wrong_tokens(tmp_path, backend, monkeypatch):
    wrong = "lorafleet_shard.kernels.triton.backend.OutputSelection"
    monkeypatch.setattr(wrong, lambda tokens, kernels: OutputSelection(tokens - 1, kernels))
    stack = Stack(TinyModel(tmp_path, num_hidden_layers=1), backend, rows=1, prefill_tokens=2)
    with pytest.raises(ModelError, match="self-check failed"):
        self_check.run(stack.runner, stack.decoder)


@pytest.mark.parametrize("backend", TRITON)
def test_the_self_check_stops_a_large_step_that_loses_splits_of_shrink(tmp_path, backend, monkeypatch):
    from lorafleet_shard.kernels.triton.lora import sum_low

    run = sum_low.run
    monkeypatch.setattr(sum_low, "run", lambda *args, **options: run(*args, **options | {"MOST_SPLITS": 1}))
    monkeypatch.setattr(forward, "LORA_SCENARIOS", [scenario for scenario in forward.LORA_SCENARIOS if scenario.eager])
    shape = {"hidden_size": 32, "intermediate_size": 130, "num_attention_heads": 1, "num_key_value_heads": 1}
    stack = Stack(TinyModel(tmp_path, num_hidden_layers=1, **shape), backend, rows=2, prefill_tokens=2, context=16)
    with pytest.raises(ModelError, match=r"self-check failed.*without a graph"):
        self_check.run(stack.runner, stack.decoder)
