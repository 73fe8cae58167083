"""What a step asks of a GPU: how many launches, and never an answer."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard import probe
from lorafleet_shard.adapters.packed import Contents
from lorafleet_shard.device import Device
from lorafleet_shard.models.checkpoint import Checkpoint
from lorafleet_shard.models.decoder import Decoder
from lorafleet_shard.models.families import llama
from lorafleet_shard.peers import Peers
from lorafleet_shard.runner import Runner, choose_backend

CAPACITY = {"prefill_tokens": 600, "context": 1024, "block_tokens": 16, "blocks": 1, "pages": 64, "slots": 1}
BASE = {"add_norm": 2, "linear": 4, "rope_and_store": 1, "attend": 2, "merge": 1}


def make_runner(layers, where):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 64}
    model = llama({"model_type": "llama", "num_hidden_layers": layers} | sizes)
    device, shapes = Device("cuda" if where == "cuda" else "cpu", "float16", model), model.tensors()
    if where == "meta":  # its tensors have no values, so any reading of one raises
        device.triton, device.where, device.download = True, torch.device("meta"), lambda tensor: tensor
    weights = Checkpoint(None, model, device.where, device.dtype)
    weights._random = lambda name: device.zeros(*shapes[name])
    decoder = Decoder(model, weights, choose_backend(device)[0], Peers())
    runner = Runner(decoder, pb.Capacity(rows=32, **CAPACITY), device)
    runner.memory.pool.describe(1, Contents(model.vocab, [(0, 0, 1)] * model.modules), range(8))
    return runner


def make_step(rows, slot, prefill, sampling=probe.COSTLIEST):
    step = probe.worst_step(pb.Capacity(rows=rows, **CAPACITY), slot, prefill)
    for start in step.starts:
        start.CopyFrom(pb.Start(row=start.row, sequence=start.sequence, slot=slot, sampling=sampling))
    return step


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in str(operator):
            self.counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **kwargs or {})


@pytest.fixture
def launches(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    mode = Launches()
    monkeypatch.setattr(InterpretedFunction, "run", lambda kernel, *_, **__: mode.counts.update([kernel.fn.__name__]))
    return mode


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("rows", "slot", "prefill", "expected"),
    [
        (32, 0, False, BASE | {"activate": 1}),
        (32, 1, False, BASE | {"activate": 1, "shrink": 4, "expand": 4}),
        (1, 1, False, BASE | {"activate": 1, "shrink": 4, "expand": 4, "attend": 1}),
        (32, 1, True, BASE | {"shrink": 4, "expand": 3, "expand_activate": 1}),
    ],
)
def test_each_layer_adds_these_launches_and_the_host_reads_no_value(launches, rows, slot, prefill, expected):
    def count(layers):
        runner = make_runner(layers, "meta")
        launches.counts.clear()
        with launches:
            runner.launch(make_step(rows, slot, prefill))
        return launches.counts.copy()

    assert count(3) - count(2) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("prefill", [False, True])
@pytest.mark.parametrize("sampling", [pb.Sampling(top_p=1), probe.COSTLIEST])
def test_launching_a_step_never_waits_for_the_gpu(prefill, sampling):
    runner = make_runner(2, "cuda")
    runner.launch(make_step(32, 1, prefill, sampling))()
    torch.cuda.set_sync_debug_mode("error")
    try:
        finish = runner.launch(make_step(32, 1, prefill, sampling))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(finish().tokens) == 32
