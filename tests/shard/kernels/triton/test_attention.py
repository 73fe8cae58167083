"""Attention splits long rows by length: the work is even, fits a graph's buffers, and gives the same answers."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.families import llama
from lorafleet_shard.config.scratch.triton import partial_bytes
from lorafleet_shard.kernels import Attention, BatchMetadata, LinearOutput
from lorafleet_shard.kernels.triton.attention import ITEM_WORDS, MERGE_WORDS, TAIL, key_range
from lorafleet_shard.kernels.triton.launches import TritonKernels
from lorafleet_shard.kernels.triton.plan import Plan
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.segments import segment_offsets
from tests.support.stack import TRITON, make_device, with_layers

CONTEXT = 1 << 15
H100_MULTIPROCESSORS = 132
SHORT_DECODES = [(576, 1)] * 127  # (cached tokens, new tokens) of each row


def llama_8b():
    """One layer of it."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    return llama({"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 512} | sizes)


@cache
def workspace_of_8b(window=0, kv_heads=8, multiprocessors=H100_MULTIPROCESSORS):
    model = with_layers(llama_8b(), sliding_window=window, num_key_value_heads=kv_heads, rope_parameters={})
    device = make_device("interpreter", model, "float16")
    device.multiprocessors = multiprocessors
    return Workspace(model, pb.Capacity(rows=256, context=CONTEXT, blocks=1), device)


def batch_of(rows):
    """A step of the base model, from the (cached tokens, new tokens) of each row."""
    starts, counts = np.array(rows).T
    positions = starts.repeat(counts) + segment_offsets(counts)
    zeros = np.zeros_like(positions)
    return BatchMetadata(
        rows=np.arange(len(rows)),
        start_positions=starts,
        query_lens=counts,
        query_start_loc=counts.cumsum() - counts,
        lora_slots=zeros,
        positions=positions,
        slot_mapping=zeros[None],
    )


def work_for(rows, workspace):
    """The attention work of the model's one layer."""
    batch = batch_of(rows)
    plan = Plan(workspace, len(batch.lora_slots), overlap=True)
    plan.fill(batch)
    [work] = plan.attention.values()
    return work


def items_of(work):
    """The items of a work list, without its padding: (items, ITEM_WORDS)."""
    items = work.view(-1, ITEM_WORDS.value)
    return items[items[:, 1] > 0]


@triton.jit
def count_iterations(work, items, out, WINDOW: tl.constexpr, N: tl.constexpr, PADDED_ITEMS: tl.constexpr):
    item = tl.minimum(tl.arange(0, PADDED_ITEMS), items - 1)
    begin, end = key_range(work + ITEM_WORDS * item, WINDOW, N)
    tl.store(out + item, (end - begin + N - 1) // N)


def iterations(work, launch, window=0):
    """How often each item's programs go round the loop over keys, by the kernel's own arithmetic."""
    items = items_of(work)
    out = torch.zeros(len(items), dtype=torch.int32)
    count_iterations[(1,)](items, len(items), out, window, launch.tile.N, triton.next_power_of_2(len(items)))
    return out


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("others", "most_iterations"),
    [
        ([], 8),
        (SHORT_DECODES[:15], 10),
        (SHORT_DECODES[:16], 10),
        (SHORT_DECODES, 14),
        ([(0, 20)], 8),
        ([(0, 4000)], 8),
    ],
)
def test_a_row_of_32000_tokens_takes_hardly_more_iterations_than_a_short_one(others, most_iterations):
    work = work_for([(31_999, 1), *others], workspace_of_8b())
    found = iterations(work.decodes, work.plan.decode)
    assert found.max() <= most_iterations  # a short row takes 10, and the long one alone would take 500
    short_decodes = [count for _, count in others].count(1)
    assert found.sum() == 500 + 10 * short_decodes, "keys were skipped, or read twice"


@pytest.mark.interpreter
@pytest.mark.parametrize(("new", "most_iterations"), [(2, 29), (30, 29), (128, 120)])
def test_a_short_prefill_over_a_long_cache_fills_the_gpu(new, most_iterations):
    work = work_for([(30_000, new), *SHORT_DECODES], workspace_of_8b())
    found = iterations(work.prefills, work.plan.prefill)
    assert found.max() <= most_iterations + 1  # of about 940
    assert 8 * len(found) >= H100_MULTIPROCESSORS


@pytest.mark.interpreter
def test_only_the_keys_inside_a_window_are_shared_out():
    work = work_for([(31_999, 1), *SHORT_DECODES], workspace_of_8b(window=4096))
    found = iterations(work.decodes, work.plan.decode, window=4096)
    assert found.max() <= 11
    assert found.sum() == 4096 // 64 + 10 * len(SHORT_DECODES)


@pytest.mark.parametrize("rows", [[*SHORT_DECODES, (640, 1)], [(0, 512)] * 16, [(0, 8192)]])
def test_even_steps_that_fill_the_gpu_are_not_split(rows):
    assert work_for(rows, workspace_of_8b()).merges[0] == 0


@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(st.integers(0, CONTEXT - 200), st.just(1) | st.integers(1, 200)), min_size=1, max_size=40),
    kv_heads=st.sampled_from([1, 32]),
    multiprocessors=st.sampled_from([8, 304]),
)
def test_any_step_fits_the_buffers_and_each_partial_result_is_written_and_merged_once(rows, kv_heads, multiprocessors):
    workspace = workspace_of_8b(0, kv_heads, multiprocessors)
    work = work_for(rows, workspace)
    items = torch.cat([items_of(work.decodes), items_of(work.prefills)]).numpy()
    first, _, _, _, splits, partial, split = items.repeat(items[:, 1], 0).T  # for each token of each item
    offset = segment_offsets(items[:, 1])
    assert sorted((first + offset)[split == 0]) == list(range(sum(count for _, count in rows)))

    numbers = (partial + offset * splits + split)[splits > 1]
    written = sorted(zip(numbers.tolist(), (first + offset)[splits > 1].tolist(), strict=True))
    merge_entries = work.merges.view(-1, MERGE_WORDS.value)[1 : 1 + work.merges[0]].tolist()
    assert written == sorted((start + i, token) for token, parts, start in merge_entries for i in range(parts))
    assert len(set(numbers)) == len(numbers)
    assert (numbers < work.plan.partials).all()
    assert 4 * work.plan.partials * 32 * (128 + TAIL.value) <= partial_bytes(workspace.model_config)


@pytest.mark.parametrize("backend", TRITON)
@pytest.mark.parametrize(("window", "dtype"), [(0, "float32"), (40, "float32"), (0, "float16"), (150, "float16")])
def test_split_and_whole_rows_equal_plain_attention(backend, window, dtype):
    """The plan is for a model whose other layers see everything, so a short window leaves some splits no key."""
    heads = 6
    kv_heads = 2
    head_dim = 12
    model = with_layers(
        llama_8b(), num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=head_dim, rope_parameters={}
    )
    device = make_device(backend, model, dtype)
    device.multiprocessors = 16
    rows = [(500, 1), (3, 1), (330, 3), (200, 1), (0, 2), (395, 5)]
    workspace = Workspace(model, pb.Capacity(rows=len(rows), context=512, blocks=32 * len(rows)), device)
    generator = torch.Generator().manual_seed(0)
    [kv_cache] = workspace.kv_caches
    kv_cache.copy_(torch.randn(kv_cache.shape, generator=generator))
    blocks = 1 + torch.randperm(workspace.capacity.blocks, generator=generator).view(len(rows), -1)
    slot_mapping = (16 * blocks[:, :, None] + torch.arange(16)).flatten(1)  # of each row's positions

    batch = batch_of(rows)
    owners = batch.rows.repeat(batch.query_lens)
    plan = Plan(workspace, len(owners) + 3, overlap=True)  # with padding, as in a graph
    plan.fill(replace(batch, slot_mapping=slot_mapping[owners, batch.positions].numpy()[None]))
    [(shape, work)] = plan.attention.items()
    for items in (work.decodes, work.prefills):
        splits = items_of(items)[:, 4]
        assert splits.min() == 1
        assert splits.max() > 4

    qkv = torch.randn(plan.tokens, heads + 2 * kv_heads, head_dim, generator=generator).to(kv_cache)
    kernels = TritonKernels(workspace, [blocks.to(device.torch_device, torch.int32)], None, plan, has_lora=False)
    attention = Attention(0, shape, window, scale=0.5, softcap=0)
    found = kernels.attend(LinearOutput(qkv.flatten(1)), attention).cpu().float()
    cache = kv_cache.cpu().float().repeat_interleave(heads // kv_heads, 2)
    for token, (row, position) in enumerate(zip(owners, batch.positions, strict=True)):
        keys, values = cache[:, slot_mapping[row, : position + 1][-window:]]
        weights = (0.5 * torch.einsum("hd,nhd->hn", qkv[token, :heads].cpu().float(), keys)).softmax(1)
        expected = torch.einsum("hn,nhd->hd", weights, values).flatten()
        torch.testing.assert_close(found[token], expected, rtol=0, atol=1e-5 if dtype == "float32" else 3e-3)
