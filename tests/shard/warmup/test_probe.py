"""Memory profiling, which only a GPU does, with made-up readings in place of CUDA's."""

import weakref

import torch

from lorafleet_shard.runner.model_runner import ModelRunner
from lorafleet_shard.warmup import probe
from tests.support.stack import Stack


def test_scratch_is_the_peak_less_the_weights_the_kv_cache_and_the_pool_and_all_of_it_is_freed(tiny, monkeypatch):
    stack = Stack(tiny, "cpu")
    events = []
    resident_bytes = []

    def make_runner(model, capacity, device):
        runner = ModelRunner(model, capacity, device)
        workspace = runner.workspace
        assert (capacity.blocks, capacity.pages) == (1, probe.PROFILING_PAGES)
        resident_bytes.extend(tensor.nbytes for tensor in [*workspace.kv_caches, workspace.pool.pages])
        events.append("allocated")
        weakref.finalize(workspace, events.append, "freed")
        return runner

    monkeypatch.setattr(probe, "ModelRunner", make_runner)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: events.append("peak reset"))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 900_000_000)
    monkeypatch.setattr(stack.device, "taken_outside_pytorch", lambda: 50_000_000)
    monkeypatch.setattr(stack.device, "release", lambda: events.append("released"))

    scratch = probe.measure_scratch(stack.decoder, stack.capacity, stack.device, weight_bytes=600_000_000)
    assert scratch == 350_000_000 - sum(resident_bytes)
    assert events == ["released", "peak reset", "allocated", "freed", "released"]
