"""Runs the worst steps that the scheduler can send, to compile every kernel and to prove the memory."""

import gc
import math
import time

import numpy as np
import torch

from lorafleet_proto import BASE_SLOT, MAX_RANK, MAX_TOP_LOGPROBS
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.modules import NormKind
from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.lora.packed import PackedHeader
from lorafleet_shard.models.interface import Model
from lorafleet_shard.platform.device import Device
from lorafleet_shard.runner.model_runner import ModelRunner

COSTLIEST_SAMPLING = pb.Sampling(temperature=1, top_p=0.9, min_p=0.01, logprobs=True, top_logprobs=MAX_TOP_LOGPROBS)
STRICTEST_RULES = pb.Rules(repetition_penalty=2, biased_tokens=[0], biases=[1], grammar=pb.Grammar())


def check_transformers_model(runner: ModelRunner, model: Model) -> None:
    """Refuses a Transformers class that would be served wrongly, before it can fail in a less telling way."""
    if model.config.transformers_info:
        from lorafleet_shard.warmup import transformers_check

        transformers_check.run(runner, model)


def warm_up(runner: ModelRunner) -> float:
    """Runs the worst step of each kind, and returns the seconds that the slowest took."""
    capacity = runner.workspace.capacity
    slowest = 0.0
    steps = [("affine", True), ("lora", False)]  # what the adapter has, and whether the step has prompt tokens
    if runner.workspace.device.triton:  # it has other kernels for a large step of each variant, which must compile too
        steps += [("lora", True), ("base", True)]
    for variant, prefill in steps:
        has_affines = variant == "affine"
        slot = BASE_SLOT if variant == "base" else _occupy_pool(runner.workspace, has_affines)
        began = time.monotonic()
        result = runner.launch(worst_step(capacity, slot, prefill, rules=has_affines))()
        slowest = max(slowest, time.monotonic() - began)
        if runner.samples and len(result.tokens) != capacity.rows:
            raise RuntimeError(f"the warm-up step failed: {dict(result.failures)}")
    return slowest


def measure_scratch(model: Model, capacity: pb.Capacity, device: Device, weights: int) -> int:
    """What the GPU loses to the worst step, beyond the weights, with next to no KV cache or pool."""
    small = pb.Capacity()
    small.CopyFrom(capacity)
    small.blocks = 1
    small.pages = min(capacity.pages, 64)
    device.release()
    torch.cuda.reset_peak_memory_stats()
    runner = ModelRunner(model, small, device)
    check_transformers_model(runner, model)
    warm_up(runner)
    used = torch.cuda.max_memory_reserved() + device.taken_outside_pytorch()
    used -= weights + runner.workspace.pool.pages.nbytes + sum(cache.nbytes for cache in runner.workspace.kv_caches)
    del runner
    gc.collect()
    device.release()
    return used


def worst_step(capacity: pb.Capacity, slot: int, prefill: bool, rules: bool = False) -> pb.StepRequest:
    """Every row samples; with `prefill`, all the prompt tokens of a step run too. They all write to block 1.

    With `rules`, every row has all of them, and a batch of prompt tokens is scored: more would only take longer.
    """
    step = pb.StepRequest()
    spare = capacity.prefill_tokens if prefill else 0
    for row in range(capacity.rows):
        count = min(1 + spare, capacity.context)
        spare -= count - 1
        start = step.starts.add(row=row, sequence=row, slot=slot, sampling=COSTLIEST_SAMPLING)
        if rules:
            start.MergeFrom(pb.Start(rules=STRICTEST_RULES, scores=True, tokens=[0] * min(count, capacity.rows + 1)))
            start.sampling.typical_p = 0 if row else 0.9  # one row makes its whole slice sort
        step.new_blocks.extend(x for index in range(math.ceil(count / BLOCK_TOKENS)) for x in (row, index, 1))
        step.rows.append(row)
        step.positions.append(0)
        step.counts.append(count)
        step.samples.append(True)
        step.tokens.extend([0] * count)
    return step


def _occupy_pool(workspace: Workspace, has_affines: bool) -> int:
    """Makes slot 1 an adapter of zeros on the first layer, at the highest rank that fits. Returns the slot to use."""
    if not workspace.capacity.slots:
        return BASE_SLOT
    pool = workspace.pool
    model_config = workspace.model_config
    layout = pool.layout
    pages = pool.page_table.shape[1]
    columns = np.array([[layout.columns(size) for size in shape] for shape in model_config.projection_shapes[0]])
    blocks = min(MAX_RANK // layout.rank, pages * layout.page_tiles // int(columns.sum()))
    firsts = (np.cumsum(columns) - columns.ravel()).reshape(-1, 2) * blocks
    header = PackedHeader(model_config.vocab_size, [(a, b, blocks) for a, b in firsts.tolist()])
    header.table += [(0, 0, 0)] * (model_config.num_modules - len(firsts))
    if has_affines and 2 * layout.columns(model_config.hidden_size) <= pages * layout.page_tiles * layout.rank:
        header.affines = {model_config.norm_affine_id(0, NormKind.BEFORE_ATTENTION): 0}
    pool.set_slot(1, header, range(pages))
    return 1
