"""Checks the forward pass: steps of each kind, through the graphs and without, against whole sequences in PyTorch.

In half precision, two correct ways of rounding can give one token of a real model very different states, and then also
every token that attends to it. Three things keep that from being mistaken for a fault:

1. The reference's keys and values are put in the KV cache, so each step starts from the same past (teacher forcing).
   That also gives steps long contexts at no cost. Its recurrent states are put in the rows' slots likewise.
2. Tokens are judged by their median error, against what rounding does to the reference itself. In float32 every
   token must agree.
3. Besides the final hidden states, the keys, values and states that a step stores are compared in every layer. The
   early layers have seen little rounding, so a fault stands out there.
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
from lorafleet_shard.warmup.self_check import states, synthetic
from lorafleet_shard.warmup.self_check.recurrence import StateWrites
from lorafleet_shard.warmup.self_check.reference import ReferenceKernels
from lorafleet_shard.warmup.self_check.tolerance import MIN_TOLERANCE, require_within, token_errors

SEQUENCE_TOKENS = 300  # enough for attention to have several splits of the keys, and several tiles in a split
MIN_MEDIAN_TOKENS = 6  # the fewest tokens that a median is taken of in half precision
# The error allowed is MIN_TOLERANCE, plus this margin times this quantile of the reference's own rounding errors.
ROUNDING_MARGIN = 3
ROUNDING_QUANTILE = 0.9
# In so many early layers, a single token fails the check too, if its error exceeds the reference's worst by more than
# this margin times MIN_TOLERANCE.
EARLY_LAYERS = 2
OUTLIER_MARGIN = 8


class Scenario(NamedTuple):
    """A kind of step. Each of its rows computes some consecutive tokens of the same reference sequence again."""

    name: str  # as an error words it
    query_lens: tuple[int, ...]  # each row's tokens. Where a step may not have so many rows, the first are left out
    # Where the first row and the last lie, from 0 at the sequence's start to 1 at its end. The others lie between.
    first_depth: float = 1
    last_depth: float = 0.85
    eager: bool = False
    # The hidden state of one token in so many is wanted. Large steps finish their last layer for those alone.
    output_stride: int = 1


BASE_SCENARIO = Scenario("a step of the base model", query_lens=(1, 2))
LORA_SCENARIOS = [
    Scenario("the decode of a long row", query_lens=(1,)),
    Scenario("a short prefill over a long cache", query_lens=(3,)),
    Scenario("a step of many rows", query_lens=(1,) * 18 + (3,), last_depth=0),  # more than a span of the LoRA kernels
    Scenario("a step without a graph", query_lens=(1, 34), last_depth=0.25, eager=True, output_stride=2),
]
# Graphs of more than OVERLAP_TOKENS run the LoRA kernels in line, and finish their last layer for a selection alone.
LARGE_SCENARIO = Scenario("a large step", query_lens=(75,) * 7, last_depth=0, output_stride=75)
AFFINE_SCENARIOS = [Scenario("a step with gains and shifts", query_lens=(1, 2))]


class Errors(NamedTuple):
    """The relative error of each token against the reference; see `token_errors`."""

    # For each layer that keeps anything, (2, tokens): of its keys and values, or of a recurrent layer's two states.
    cache: dict[int, Tensor]
    hidden: Tensor  # (tokens,)


@dataclass(frozen=True, eq=False)
class ReferenceSequence:
    """A sequence whose keys and values lie in the cache, as plain PyTorch has computed them."""

    lora_slot: int
    tokens: list[int]
    blocks: range  # its blocks of the KV cache
    hidden: Tensor  # (tokens, hidden_size), computed in float32
    state_writes: dict[int, StateWrites]  # by recurrent layer
    rounding: Errors  # how far plain PyTorch itself is off when it computes in the model's dtype


class Row(NamedTuple):
    """One entry of a step: the tokens of a reference sequence from `start` up to `end`."""

    sequence: ReferenceSequence
    start: int
    end: int


def check_forward(runner: ModelRunner, model: Model, seed: int) -> None:
    """Runs each scenario that the capacity allows: on the base model, with LoRA, and with LoRA and affines."""
    workspace = runner.workspace
    capacity = workspace.capacity
    # The base model's sequence has the even blocks and an adapter's has the odd ones, so neither is contiguous.
    # If the KV cache has a single block, they use it one after the other.
    cached_sequences = min(2, capacity.blocks)
    length = min(SEQUENCE_TOKENS, capacity.context, capacity.blocks // cached_sequences * BLOCK_TOKENS)
    last_block = cached_sequences * math.ceil(length / BLOCK_TOKENS)
    base_blocks = range(cached_sequences, last_block + 1, cached_sequences)
    adapter_blocks = range(1, last_block + 1, cached_sequences)
    generator = torch.Generator().manual_seed(seed)
    # All shards need the same tokens, so these are drawn before the adapters, whose sizes differ between shards.
    base_tokens, adapter_tokens = torch.randint(workspace.model_config.vocab_size, (2, length), generator=generator)

    base = _make_reference(runner, model, adapter=None, tokens=base_tokens, blocks=base_blocks)
    errors = _run_scenario(runner, BASE_SCENARIO, base)
    _check_errors(workspace, errors[base], base, f"in {BASE_SCENARIO.name}")

    # Each further step also decodes a token of the base model's sequence, which the adapter must leave alone. Those
    # tokens are judged together at the end.
    companion = base if cached_sequences == 2 and capacity.rows > 1 else None
    companion_errors = []
    lora_scenarios = list(LORA_SCENARIOS)
    max_tokens = capacity.rows + capacity.prefill_tokens
    if capacity.rows > len(LARGE_SCENARIO.query_lens) and max_tokens > sum(LARGE_SCENARIO.query_lens):
        lora_scenarios.append(LARGE_SCENARIO)
    for scenarios, with_affines in (lora_scenarios, False), (AFFINE_SCENARIOS, True):
        adapter = synthetic.install_lora(workspace, generator, with_affines)
        adapted = _make_reference(runner, model, adapter, adapter_tokens, adapter_blocks)
        for scenario in scenarios:
            errors = _run_scenario(runner, scenario, adapted, companion)
            where = f"in {scenario.name}, with an adapter" if adapter else f"in {scenario.name}"
            _check_errors(workspace, errors[adapted], adapted, where)
            companion_errors += errors[base]
    if companion:
        _check_errors(workspace, companion_errors, base, "in the base's rows beside an adapter's")


def _make_reference(
    runner: ModelRunner, model: Model, adapter: LoRAWeights | None, tokens: Tensor, blocks: range
) -> ReferenceSequence:
    """Runs the sequence through plain PyTorch twice.

    The run in float32 writes its keys and values to `blocks`. The run in the model's dtype measures the rounding.
    """
    workspace = runner.workspace
    device = workspace.device
    length = len(tokens)
    positions = np.arange(length)
    block_tables = np.array([workspace.blocks_in_groups(block) for block in blocks]) * workspace.block_strides
    token_blocks = block_tables[positions // BLOCK_TOKENS].T  # (KV cache groups, tokens)
    slot_mapping = device.upload(token_blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS)
    slots_of_layer = [slot_mapping[group] for group in workspace.group_of_layer]
    embeddings = runner.embed(tokens.to(device.torch_device), np.full(length, BASE_SLOT))
    weights = adapter or LoRAWeights(workspace.model_config.vocab_size)
    cache_errors = {}

    def store(layer: int, keys_and_values: Tensor) -> None:
        workspace.kv_caches[layer][:, slots_of_layer[layer]] = keys_and_values.to(device.dtype)

    def compare(layer: int, keys_and_values: Tensor) -> None:
        stored = workspace.kv_caches[layer][:, slots_of_layer[layer]]
        cache_errors[layer] = token_errors(keys_and_values.flatten(2), stored.flatten(2)).cpu()

    exact_kernels = ReferenceKernels(workspace, weights, dtype=torch.float32, length=length, observe=store)
    rounding_kernels = ReferenceKernels(workspace, weights, dtype=device.dtype, length=length, observe=compare)
    exact = model.forward(embeddings.clone(), exact_kernels)
    rounded = model.forward(embeddings, rounding_kernels)
    for layer, writes in exact_kernels.state_writes.items():
        cache_errors[layer] = states.rounding_errors(rounding_kernels.state_writes[layer], writes)
    return ReferenceSequence(
        lora_slot=synthetic.SLOT if adapter else BASE_SLOT,
        tokens=tokens.tolist(),
        blocks=blocks,
        hidden=exact,
        state_writes=exact_kernels.state_writes,
        rounding=Errors(cache=cache_errors, hidden=token_errors(rounded, exact).cpu()),
    )


def _run_scenario(
    runner: ModelRunner, scenario: Scenario, sequence: ReferenceSequence, companion: ReferenceSequence | None = None
) -> defaultdict[ReferenceSequence, list[Errors]]:
    """Returns each sequence's errors in each step. A companion decodes one token in every step."""
    errors_by_sequence = defaultdict(list)
    for rows in _plan_steps(runner.workspace, scenario, sequence, reserved_rows=1 if companion else 0):
        if companion:
            rows.append(Row(companion, rows[0].start, rows[0].start + 1))
        for step_sequence, errors in _run_step(runner, rows, scenario).items():
            errors_by_sequence[step_sequence].append(errors)
    return errors_by_sequence


def _plan_steps(
    workspace: Workspace, scenario: Scenario, sequence: ReferenceSequence, reserved_rows: int
) -> Iterator[list[Row]]:
    """The rows of one step of the scenario, or of more if it has too few tokens for a median.

    Each step is cut to what the capacity allows, and leaves room for `reserved_rows` more rows of one token.
    """
    max_rows = workspace.capacity.rows - reserved_rows
    max_tokens = max_rows + workspace.capacity.prefill_tokens
    length = len(sequence.tokens)
    query_lens = [min(query_len, length, max_tokens) for query_len in scenario.query_lens[-max_rows:]]
    repeats = 1 if workspace.device.dtype == torch.float32 else math.ceil(MIN_MEDIAN_TOKENS / sum(query_lens))
    all_depths = np.linspace(scenario.first_depth, scenario.last_depth, repeats * len(query_lens))
    for depths in all_depths.reshape(repeats, -1).tolist():
        rows: list[Row] = []
        for query_len, depth in zip(query_lens, depths, strict=True):
            if sum(row.end - row.start for row in rows) + query_len > max_tokens:
                yield rows
                rows = []
            start = round(depth * (length - query_len))
            rows.append(Row(sequence, start, start + query_len))
        yield rows


def _run_step(runner: ModelRunner, rows: list[Row], scenario: Scenario) -> dict[ReferenceSequence, Errors]:
    """Runs one step through the real back end, and returns each sequence's errors. It leaves the cache as it was."""
    workspace = runner.workspace
    forward_batch = runner.accept(_make_request(rows, workspace))
    batch = forward_batch.batch
    num_tokens = len(batch.positions)
    stride = scenario.output_stride
    output_indices = np.arange(min(stride, num_tokens) - 1, num_tokens, stride)

    slot_mapping = workspace.device.upload(batch.slot_mapping)
    # The reference's keys and values for the step's own tokens are set aside and erased, so that the step must write
    # them. The copy is on the host, since the device's budget has no room for it.
    written = {
        layer: (kv_cache, slot_mapping[workspace.group_of_layer[layer]])
        for layer, kv_cache in enumerate(workspace.kv_caches)
        if kv_cache.numel()  # not every layer has a cache of its own
    }
    saved = {layer: kv_cache[:, slots].cpu() for layer, (kv_cache, slots) in written.items()}
    for kv_cache, slots in written.values():
        kv_cache[:, slots] = 0
    ordered = [rows[number] for number in batch.rows]  # the runner has sorted the entries by adapter
    state_entries = [
        states.StateEntry(slot, row.sequence.state_writes, row.start, row.end)
        for slot, row in zip(batch.state_slots.tolist(), ordered, strict=True)
    ]
    states.set_states(workspace, state_entries)
    hidden = runner.forward(forward_batch, output_indices, eager=scenario.eager)
    cache_errors = states.state_errors(workspace, state_entries)
    for layer, (kv_cache, slots) in written.items():
        expected = saved[layer].to(workspace.device.torch_device)
        cache_errors[layer] = token_errors(kv_cache[:, slots].flatten(2), expected.flatten(2)).cpu()
        kv_cache[:, slots] = expected

    expected_hidden = torch.cat([row.sequence.hidden[row.start : row.end] for row in ordered])
    hidden_errors = token_errors(hidden, expected_hidden[output_indices.tolist()]).cpu()
    errors = {}
    for sequence in dict.fromkeys(row.sequence for row in rows):
        token_mask = np.repeat([row.sequence is sequence for row in ordered], batch.query_lens)
        errors[sequence] = Errors(
            cache={layer: found[:, token_mask] for layer, found in cache_errors.items()},
            hidden=hidden_errors[token_mask[output_indices]],
        )
    return errors


def _make_request(rows: list[Row], workspace: Workspace) -> pb.StepRequest:
    """The step as the router would send it. Every row is new, and shares the blocks of its reference sequence."""
    step = pb.StepRequest()
    for number, (sequence, start, end) in enumerate(rows):
        step.starts.add(row=number, slot=sequence.lora_slot)
        for index, block in enumerate(sequence.blocks):
            step.new_blocks.extend((number, index, *workspace.blocks_in_groups(block)))
        step.rows.append(number)
        step.positions.append(start)
        step.counts.append(end - start)
        step.samples.append(False)
        step.tokens.extend(sequence.tokens[start:end])
    return step


def _check_errors(workspace: Workspace, steps: list[Errors], sequence: ReferenceSequence, where: str) -> None:
    """Raises the self-check's failure if the sequence's errors in these steps are more than rounding explains."""
    errors = Errors(
        cache={layer: torch.cat([step.cache[layer] for step in steps], 1) for layer in sorted(steps[0].cache)},
        hidden=torch.cat([step.hidden for step in steps]),
    )
    rounding = sequence.rounding
    device = workspace.device
    num_layers = workspace.model_config.num_hidden_layers
    min_tolerance = MIN_TOLERANCE[device.dtype]
    # Rounding may send a token to another expert in any layer, so with experts no single token counts.
    has_experts = workspace.model_config.has_experts
    every_token_counts = device.dtype == torch.float32 and not has_experts

    def check(found: Tensor, rounded: Tensor, what: str, is_early: bool) -> None:
        allowed = min_tolerance + ROUNDING_MARGIN * float(rounded.quantile(ROUNDING_QUANTILE))
        error = found.max() if every_token_counts else found.median()
        require_within(float(error), allowed, f"{where}, the {what}", device)
        if is_early and not has_experts:
            allowed = OUTLIER_MARGIN * min_tolerance + float(rounded.max())
            require_within(float(found.max()), allowed, f"{where}, one token's {what}", device)

    cache_names = ("latents",) if workspace.model_config.latent_attention else ("keys", "values")
    for layer, in_layer in errors.cache.items():
        names = ("convolution's inputs", "states") if layer in sequence.state_writes else cache_names
        for name, found, rounded in zip(names, in_layer, rounding.cache[layer], strict=True):
            check(found, rounded, f"{name} in layer {layer}", is_early=layer < EARLY_LAYERS)
    if len(errors.hidden):
        check(errors.hidden, rounding.hidden, "final hidden states", is_early=num_layers < EARLY_LAYERS)
