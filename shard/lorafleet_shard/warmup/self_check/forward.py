"""Checks the forward pass: steps of each kind, through the graphs and without, against whole sequences in PyTorch.

In half precision, two sound ways of rounding can carry a token of a real model far apart, and then all that attend to
it. Three things keep that from being mistaken for a fault:

1. The reference's keys and values are put in the KV cache, so each step starts from the same past (teacher forcing).
   That also gives steps long contexts at no cost.
2. Tokens are judged by their median error, against what rounding does to the reference itself. In float32 every
   token must agree.
3. Besides the final hidden states, the keys and values that a step stores are compared in every layer. The early
   layers have seen little rounding, so a fault stands out there.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorafleet_proto import BASE_SLOT
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.lora.weights import LoRAWeights
from lorafleet_shard.models.interface import Model
from lorafleet_shard.runner.model_runner import ModelRunner
from lorafleet_shard.warmup.self_check import synthetic
from lorafleet_shard.warmup.self_check.reference import ReferenceKernels
from lorafleet_shard.warmup.self_check.tolerance import LEAST_TOLERANCE, require_within, token_errors

LENGTH = 300  # of a sequence: several splits of its keys, and several tiles in a split
MEDIAN_TOKENS = 6  # the fewest that a median is taken of in half precision
ROUNDING_QUANTILE = 0.9
ROUNDING_MARGIN = 3
# In the first layers, one token that is this many least tolerances further off than any of the reference's fails too.
EARLY_LAYERS = 2
OUTLIER_MARGIN = 8


class Scenario(NamedTuple):
    """A kind of step, made of stretches of one sequence."""

    name: str
    counts: tuple[int, ...]  # each row's tokens. Where a step may not have so many rows, the first are left out
    # Where the first row and the last lie, from 0 at the sequence's start to 1 at its end. The others lie between.
    first: float = 1
    last: float = 0.85
    eager: bool = False
    stride: int = 1  # one token in so many is wanted. Large steps finish their last layer for those alone


BASE_SCENARIO = Scenario("a step of the base model", counts=(1, 2))
LORA_SCENARIOS = [
    Scenario("the decode of a long row", counts=(1,)),
    Scenario("a short prefill over a long cache", counts=(3,)),
    Scenario("a step of many rows", counts=(1,) * 18 + (3,), last=0),  # more than a span of the LoRA kernels
    Scenario("a step without a graph", counts=(1, 34), last=0.25, eager=True, stride=2),
]
# Graphs of more than 512 tokens have the LoRA kernels in line, and a last layer of their own.
LARGE_SCENARIO = Scenario("a large step", counts=(75,) * 7, last=0, stride=75)
AFFINE_SCENARIOS = [Scenario("a step with gains and shifts", counts=(1, 2))]


class Errors(NamedTuple):
    """Relative, token by token."""

    cache: Tensor  # (layers, keys or values, tokens)
    hidden: Tensor  # (tokens,)


@dataclass(frozen=True, eq=False)
class ReferenceSequence:
    """A sequence whose keys and values lie in the cache, as plain PyTorch has computed them."""

    slot: int
    tokens: list[int]
    blocks: range
    hidden: Tensor  # (tokens, hidden size)
    rounding: Errors  # of plain PyTorch in the model's dtype


class Row(NamedTuple):
    """One entry of a step: the tokens of a reference sequence from `start` up to `end`."""

    sequence: ReferenceSequence
    start: int
    end: int


def check_forward(runner: ModelRunner, model: Model, seed: int) -> None:
    workspace = runner.workspace
    capacity = workspace.capacity
    # The blocks of the base's sequence and of an adapter's alternate. With a single block they take turns.
    lanes = min(2, capacity.blocks)
    length = min(LENGTH, capacity.context, capacity.blocks // lanes * BLOCK_TOKENS)
    last_block = lanes * math.ceil(length / BLOCK_TOKENS)
    base_blocks = range(lanes, last_block + 1, lanes)
    adapter_blocks = range(1, last_block + 1, lanes)
    generator = torch.Generator().manual_seed(seed)
    # Drawn first, since all shards need the same tokens and their adapters have different sizes.
    base_tokens, adapter_tokens = torch.randint(workspace.model_config.vocab_size, (2, length), generator=generator)

    base = _make_reference(runner, model, None, base_tokens, base_blocks)
    _judge(workspace, _run_scenario(runner, BASE_SCENARIO, base)[base], base, f"in {BASE_SCENARIO.name}")

    # Each further step also decodes a token of the base's sequence. Those are judged together.
    companion = base if lanes == 2 and capacity.rows > 1 else None
    companion_errors = []
    lora_scenarios = list(LORA_SCENARIOS)
    max_tokens = capacity.rows + capacity.prefill_tokens
    if capacity.rows > len(LARGE_SCENARIO.counts) and max_tokens > sum(LARGE_SCENARIO.counts):
        lora_scenarios.append(LARGE_SCENARIO)
    for scenarios, with_affines in (lora_scenarios, False), (AFFINE_SCENARIOS, True):
        adapter = synthetic.install_lora(workspace, generator, with_affines)
        adapted = _make_reference(runner, model, adapter, adapter_tokens, adapter_blocks)
        for scenario in scenarios:
            errors = _run_scenario(runner, scenario, adapted, companion)
            _judge(
                workspace, errors[adapted], adapted, f"in {scenario.name}" + (", with an adapter" if adapter else "")
            )
            companion_errors += errors[base]
    if companion:
        _judge(workspace, companion_errors, base, "in the base's rows beside an adapter's")


def _make_reference(
    runner: ModelRunner, model: Model, adapter: LoRAWeights | None, tokens: Tensor, blocks: range
) -> ReferenceSequence:
    workspace = runner.workspace
    device = workspace.device
    length = len(tokens)
    positions = np.arange(length)
    slot_mapping = device.upload(np.array(blocks)[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS)
    embeddings = runner.embed_and_head.embed(tokens.to(device.torch_device), np.full(length, BASE_SLOT))
    changes = adapter or LoRAWeights(workspace.model_config.vocab_size)
    cache_errors = []

    def store(layer: int, keys_and_values: Tensor) -> None:
        workspace.kv_caches[layer][:, slot_mapping] = keys_and_values.to(device.dtype)

    def compare(layer: int, keys_and_values: Tensor) -> None:
        cache_errors.append(
            token_errors(keys_and_values.flatten(2), workspace.kv_caches[layer][:, slot_mapping].flatten(2))
        )

    exact = model.forward(embeddings.clone(), ReferenceKernels(workspace, changes, torch.float32, length, store))
    rounded = model.forward(embeddings, ReferenceKernels(workspace, changes, device.dtype, length, compare))
    return ReferenceSequence(
        slot=synthetic.SLOT if adapter else BASE_SLOT,
        tokens=tokens.tolist(),
        blocks=blocks,
        hidden=exact,
        rounding=Errors(torch.stack(cache_errors).cpu(), token_errors(rounded, exact).cpu()),
    )


def _run_scenario(
    runner: ModelRunner, scenario: Scenario, sequence: ReferenceSequence, companion: ReferenceSequence | None = None
) -> defaultdict[ReferenceSequence, list[Errors]]:
    """For each sequence, its errors in each step."""
    found = defaultdict(list)
    for rows in _steps(runner.workspace, scenario, sequence, spare=1 if companion else 0):
        if companion:
            rows.append(Row(companion, rows[0].start, rows[0].start + 1))
        for own, errors in _run_step(runner, rows, scenario).items():
            found[own].append(errors)
    return found


def _steps(workspace: Workspace, scenario: Scenario, sequence: ReferenceSequence, spare: int) -> Iterator[list[Row]]:
    """One step of the scenario, or more if it has too few tokens for a median.

    Each is cut to what the capacity allows, less `spare` rows of one token.
    """
    most_rows = workspace.capacity.rows - spare
    most_tokens = most_rows + workspace.capacity.prefill_tokens
    length = len(sequence.tokens)
    counts = [min(count, length, most_tokens) for count in scenario.counts[-most_rows:]]
    repeats = 1 if workspace.device.dtype == torch.float32 else math.ceil(MEDIAN_TOKENS / sum(counts))
    for depths in np.linspace(scenario.first, scenario.last, repeats * len(counts)).reshape(repeats, -1).tolist():
        rows: list[Row] = []
        for count, depth in zip(counts, depths, strict=True):
            if sum(row.end - row.start for row in rows) + count > most_tokens:
                yield rows
                rows = []
            start = round(depth * (length - count))
            rows.append(Row(sequence, start, start + count))
        yield rows


def _run_step(runner: ModelRunner, rows: list[Row], scenario: Scenario) -> dict[ReferenceSequence, Errors]:
    """Leaves the cache as it found it."""
    workspace = runner.workspace
    forward_batch = runner.accept(_message(rows))
    batch = forward_batch.batch
    count = len(batch.slot_mapping)
    output_indices = np.arange(min(scenario.stride, count) - 1, count, scenario.stride)

    slot_mapping = workspace.device.upload(batch.slot_mapping)
    # The copy is on the host, since the device's budget has no room for it.
    saved = [layer[:, slot_mapping].cpu() for layer in workspace.kv_caches]
    for layer in workspace.kv_caches:
        layer[:, slot_mapping] = 0
    hidden = runner.forward(forward_batch, output_indices, scenario.eager)
    layer_errors = []
    for layer, on_host in zip(workspace.kv_caches, saved, strict=True):
        expected = on_host.to(workspace.device.torch_device)
        layer_errors.append(token_errors(layer[:, slot_mapping].flatten(2), expected.flatten(2)))
        layer[:, slot_mapping] = expected
    cache_errors = torch.stack(layer_errors).cpu()

    ordered = [rows[number] for number in batch.rows]
    expected_hidden = torch.cat([row.sequence.hidden[row.start : row.end] for row in ordered])
    hidden_errors = token_errors(hidden, expected_hidden[output_indices.tolist()]).cpu()
    errors = {}
    for sequence in dict.fromkeys(row.sequence for row in rows):
        own = np.repeat([row.sequence is sequence for row in ordered], batch.query_lens)
        errors[sequence] = Errors(cache_errors[:, :, own], hidden_errors[own[output_indices]])
    return errors


def _message(rows: list[Row]) -> pb.StepRequest:
    step = pb.StepRequest()
    for number, (sequence, start, end) in enumerate(rows):
        step.starts.add(row=number, slot=sequence.slot)
        for index, block in enumerate(sequence.blocks):
            step.new_blocks.extend((number, index, block))
        step.rows.append(number)
        step.positions.append(start)
        step.counts.append(end - start)
        step.samples.append(False)
        step.tokens.extend(sequence.tokens[start:end])
    return step


def _judge(workspace: Workspace, steps: list[Errors], sequence: ReferenceSequence, where: str) -> None:
    errors = Errors(torch.cat([step.cache for step in steps], 2), torch.cat([step.hidden for step in steps]))
    rounding = sequence.rounding
    device = workspace.device
    least = LEAST_TOLERANCE[device.dtype]
    # Rounding may send a token to another expert in any layer, so with experts no single token counts.
    has_experts = workspace.model_config.has_experts
    every_token_counts = device.dtype == torch.float32 and not has_experts

    def judge(found: Tensor, rounded: Tensor, what: str, is_early: bool) -> None:
        allowed = least + ROUNDING_MARGIN * float(rounded.quantile(ROUNDING_QUANTILE))
        error = found.max() if every_token_counts else found.median()
        require_within(float(error), allowed, f"{where}, the {what}", device)
        if is_early and not has_experts:
            allowed = OUTLIER_MARGIN * least + float(rounded.max())
            require_within(float(found.max()), allowed, f"{where}, one token's {what}", device)

    for layer in range(workspace.model_config.num_hidden_layers):
        for name, found, rounded in zip(("keys", "values"), errors.cache[layer], rounding.cache[layer], strict=True):
            judge(found, rounded, f"{name} in layer {layer}", is_early=layer < EARLY_LAYERS)
    if len(errors.hidden):
        judge(
            errors.hidden,
            rounding.hidden,
            "final hidden states",
            is_early=workspace.model_config.num_hidden_layers < EARLY_LAYERS,
        )
