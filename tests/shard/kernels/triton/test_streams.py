"""The LoRA stream, which only a GPU has, with stand-ins that log what is put on each stream."""

from contextlib import contextmanager

import pytest
import torch

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.families import llama
from lorafleet_shard.kernels import Linear
from lorafleet_shard.kernels.triton import lora
from lorafleet_shard.kernels.triton.launches import TritonKernels
from lorafleet_shard.kernels.triton.plan import Plan
from lorafleet_shard.kernels.workspace import Workspace
from tests.support.stack import make_device


class LoggingStream:
    """Stands in for a CUDA stream, and logs each wait for another."""

    def __init__(self, name, log):
        self.name = name
        self._log = log

    def wait_stream(self, other):
        self._log.append(f"{self.name} waits for {other.name}")


@pytest.mark.interpreter
def test_overlapped_lora_forks_before_the_base_matmul_and_joins_after_it(monkeypatch):
    log = []
    current = [LoggingStream("main", log)]

    @contextmanager
    def use_stream(stream):
        current.append(stream)
        yield
        current.pop()

    def launch(kernel, *_, **__):
        log.append(f"{kernel.fn.__name__} on {current[-1].name}")

    def matmul(x):
        log.append(f"matmul on {current[-1].name}")
        return x

    monkeypatch.setattr(torch.cuda, "current_stream", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "stream", use_stream)
    monkeypatch.setattr(type(lora.shrink), "run", launch)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
    model_config = llama({"model_type": "llama", "num_hidden_layers": 1} | sizes)
    capacity = pb.Capacity(rows=4, context=16, blocks=1)
    workspace = Workspace(model_config, capacity, make_device("interpreter", model_config))
    plan = Plan(workspace, tokens=4, overlap=True)
    kernels = TritonKernels(workspace, None, LoggingStream("lora", log), plan, has_lora=True)

    kernels.linear(torch.zeros(4, 64), Linear(matmul, first_module=0, output_sizes=(64,)))
    assert log == ["lora waits for main", "shrink on lora", "expand on lora", "matmul on main", "main waits for lora"]
