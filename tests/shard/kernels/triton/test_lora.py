"""The LoRA kernels of large steps, which overlap nothing: enough programs, and right at any split and rank."""

import numpy as np
import pytest
import torch

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.families import llama
from lorafleet_shard.config.modules import FUSED_LINEARS
from lorafleet_shard.config.scratch.triton import SHRINK_BYTES, split_shrink_bytes
from lorafleet_shard.kernels import BatchMetadata, Linear
from lorafleet_shard.kernels.triton import lora
from lorafleet_shard.kernels.triton.launches import TritonKernels
from lorafleet_shard.kernels.triton.plan import Plan
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.lora.packed import pack
from lorafleet_shard.lora.weights import LoRALayerWeights, LoRAWeights
from tests.support.stack import TRITON, make_device, with_layers

DOWN = FUSED_LINEARS[-1].start


def make_workspace(backend, hidden, intermediate, multiprocessors, pages=0):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": 2, "vocab_size": 64}
    model = with_layers(llama({"model_type": "llama", "num_hidden_layers": 1} | sizes), rope_parameters={})
    device = make_device(backend, model, "float16")
    device.multiprocessors = multiprocessors
    return Workspace(model, pb.Capacity(rows=128, context=16, blocks=1, pages=pages, slots=4), device)


def kernels_without_overlap(workspace, lora_slots):
    empty = np.zeros(0, np.int64)
    batch = BatchMetadata(
        rows=empty,
        start_positions=empty,
        query_lens=empty,
        query_start_loc=empty,
        lora_slots=np.array(lora_slots),
        positions=empty,
        slot_mapping=empty[None],
    )
    plan = Plan(workspace, len(lora_slots), overlap=False)
    plan.fill(batch)
    return TritonKernels(workspace, None, None, plan, has_lora=True), plan


@pytest.mark.interpreter
@pytest.mark.parametrize(("tokens", "most_iterations"), [(640, 7), (1024, 7), (2048, 14), (8192, 56)])
def test_the_down_projections_shrink_has_a_program_for_each_multiprocessor(monkeypatch, tokens, most_iterations):
    launches = {}
    monkeypatch.setattr(
        type(lora.shrink), "run", lambda kernel, *args, grid, **_: launches.update({kernel: (grid, args)})
    )
    workspace = make_workspace("interpreter", hidden=4096, intermediate=14336, multiprocessors=132)
    kernels, plan = kernels_without_overlap(workspace, [1] * tokens)
    kernels.linear(torch.empty(tokens, 14336, dtype=torch.float16), Linear(lambda x: x, DOWN, (4096,)))

    (parts, splits, lanes), (_, low, *_) = launches[lora.shrink]
    assert parts * splits * min(lanes, plan.span_count) >= 132
    assert workspace.pool.layout.columns(14336) / splits <= most_iterations
    assert low.nbytes <= max(tokens * SHRINK_BYTES, split_shrink_bytes(workspace.model_config, workspace.pool.layout))


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize("multiprocessors", [1, 3, 132])  # for no split, an uneven one, and one for each tile
def test_ranks_below_at_and_above_one_pass_equal_plain_matmuls(backend, multiprocessors):
    workspace = make_workspace(backend, hidden=64, intermediate=300, multiprocessors=multiprocessors, pages=256)
    pool = workspace.pool
    assert pool.layout.columns(300) == 5
    generator = torch.Generator().manual_seed(0)
    free = torch.randperm(len(pool.pages), generator=generator).tolist()
    lora_slots = [1] * 33 + [0, 2, 2, 3, 4]
    x = torch.randn(len(lora_slots), 300, generator=generator).half()
    expected = torch.ones(len(lora_slots), 64)
    for slot, rank in enumerate((8, 20, 64, 72), 1):
        a = (torch.randn(rank, 300, generator=generator) / 300**0.5).half()
        b = (torch.randn(64, rank, generator=generator) / rank**0.5).half()
        adapter = LoRAWeights(64, {DOWN: LoRALayerWeights(a, b, scaling=1)})
        header, tiles = pack(adapter, workspace.model_config, pool.layout, torch.float16)
        pages = [free.pop() for _ in tiles]
        pool.pages[pages] = tiles.to(pool.pages.device)
        pool.set_slot(slot, header, pages)
        own = torch.tensor(lora_slots) == slot
        expected[own] += x[own].float() @ a.float().T @ b.float().T

    kernels, _ = kernels_without_overlap(workspace, lora_slots)
    found = kernels.linear(x.to(pool.pages.device), Linear(lambda x: x.new_ones(len(x), 64), DOWN, (64,)))
    torch.testing.assert_close(found.y.cpu().float(), expected, rtol=0, atol=5e-3)
