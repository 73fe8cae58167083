"""A mixture of experts: routing, a grouped GEMM with LoRA, and the weighted sum of the experts' outputs.

A pair is a token with one of its experts. `sort_pairs` orders the pairs by expert, and all that follows has a row for
each pair in that order. The sort is stable, so an expert's tokens of one adapter stay together. It makes two work
lists, each a count followed by its entries:

    blocks  consecutive rows of one expert, for the base model's GEMM
    spans   consecutive rows of one expert and one adapter, for LoRA

How long the lists are is known only as a step runs. So the jobs of a launch are enough for the longest.
"""

import math

import numpy as np

from lorafleet_shard.config.quantization import RUN
from lorafleet_shard.kernels.cpu.source import matmul as dense
from lorafleet_shard.kernels.cpu.source import quantized
from lorafleet_shard.kernels.cpu.source.codes import run_bytes
from lorafleet_shard.kernels.cpu.source.jit import ceil_div, inline, split_evenly
from lorafleet_shard.kernels.cpu.source.lora import RANKS_AT_ONCE, PagedAdapter, PagedMatrix, expand, shrink
from lorafleet_shard.kernels.cpu.source.pointers import (
    Bytes,
    Floats,
    Ints,
    Stored,
    is_given,
    stack_floats,
    stack_longs,
)
from lorafleet_shard.kernels.cpu.source.tiles import PANEL
from lorafleet_shard.kernels.cpu.source.vectors import exp, load_masked, reduce_sum, splat, store_masked, times_sigmoid

BLOCK_WORDS = 3  # the first row, the number of rows, and the expert
SPAN_WORDS = 4  # the same, and the adapter's slot
LAST_CHOICE = np.float32(-1e30)  # stands for NaN, so that even a broken token gets experts that exist
TAKEN = np.float32(-math.inf)


@inline
def route(
    job: int, jobs: int, logits: Floats, expert_ids: Ints, weights: Floats, tokens: int, experts: int, top_k: int,
    sigmoid: int, normalize: int, scale: float, groups: int, top_groups: int,
    choice_bias: Floats, expert_scales: Floats,
) -> None:  # fmt: skip
    """Chooses each token's experts, as a `RouterConfig` says. A job has some tokens.

    logits                      (tokens, experts)
    expert_ids, weights         (tokens, top_k)
    choice_bias, expert_scales  (experts,), or null
    """
    scores = stack_floats(experts)
    choices = stack_floats(experts)  # what the experts are ranked by
    group_scores = stack_floats(groups)
    start, stop = split_evenly(job, jobs, tokens)
    for token in range(start, stop):
        row = logits + token * experts
        _score(row, scores, experts, sigmoid)
        for expert in range(experts):
            choice = scores[expert] if sigmoid else row[expert]
            if is_given(choice_bias):
                choice += choice_bias[expert]
            choices[expert] = choice if choice > LAST_CHOICE else LAST_CHOICE
        if top_groups < groups:
            _keep_best_groups(choices, group_scores, experts // groups, groups, top_groups)
        total = np.float32(1e-20)
        for pair in range(token * top_k, (token + 1) * top_k):
            best = _argmax(choices, experts)
            choices[best] = TAKEN
            expert_ids[pair] = best
            total += scores[best]
        factor = scale / total if normalize else scale
        for pair in range(token * top_k, (token + 1) * top_k):
            weights[pair] = scores[expert_ids[pair]] * factor
            if is_given(expert_scales):
                weights[pair] *= expert_scales[expert_ids[pair]]


@inline
def _score(logits: Floats, scores: Floats, experts: int, sigmoid: int) -> None:
    """scores = the sigmoids of one token's logits, or else their softmax."""
    highest = logits[_argmax(logits, experts)]
    for first in range(0, experts, PANEL):
        values = load_masked(logits + first, PANEL, experts - first)
        values = times_sigmoid(splat(1, PANEL), values) if sigmoid else exp(values - highest)
        store_masked(scores + first, values, experts - first)
    if not sigmoid:
        total = np.float32(0)
        for expert in range(experts):
            total += scores[expert]
        for expert in range(experts):
            scores[expert] /= total


@inline
def _argmax(values: Floats, count: int) -> int:
    """The index of the first of the highest values."""
    best = 0
    for index in range(1, count):
        if values[index] > values[best]:
            best = index
    return best


@inline
def _keep_best_groups(choices: Floats, group_scores: Floats, size: int, groups: int, top_groups: int) -> None:
    """Ranks the groups by the sum of their best two experts, and puts the experts of all but the top ones last."""
    for group in range(groups):
        members = choices + group * size
        best = _argmax(members, size)
        highest = members[best]
        members[best] = TAKEN
        group_scores[group] = highest + members[_argmax(members, size)]
        members[best] = highest
    for _ in range(top_groups):
        group_scores[_argmax(group_scores, groups)] = TAKEN
    for expert in range(groups * size):
        if group_scores[expert // size] != TAKEN:
            choices[expert] = LAST_CHOICE


@inline
def sort_pairs(
    job: int, jobs: int, expert_ids: Ints, pair_rows: Ints, row_tokens: Ints, blocks: Ints, spans: Ints,
    pairs: int, experts: int, top_k: int, block_rows: int, lora_slots: Ints,
) -> None:  # fmt: skip
    """A counting sort of the pairs by expert, which also writes the work lists. It is a single job.

    expert_ids  (pairs,), token by token
    pair_rows   (pairs,): gets each pair's row
    row_tokens  (pairs,): gets each row's token
    block_rows  the most rows in a block, and so in a span
    """
    next_rows = stack_longs(experts + 1)
    for expert in range(experts + 1):
        next_rows[expert] = 0
    for pair in range(pairs):
        next_rows[expert_ids[pair] + 1] += 1
    blocks[0] = 0
    for expert in range(experts):
        count = next_rows[expert + 1]
        next_rows[expert + 1] += next_rows[expert]
        parts = ceil_div(count, block_rows)
        for part in range(parts):
            start, stop = split_evenly(part, parts, count)
            block = blocks + (1 + BLOCK_WORDS * blocks[0])
            block[0] = next_rows[expert] + start
            block[1] = stop - start
            block[2] = expert
            blocks[0] += 1
    for pair in range(pairs):
        row = next_rows[expert_ids[pair]]
        next_rows[expert_ids[pair]] = row + 1
        pair_rows[pair] = row
        row_tokens[row] = pair // top_k
    _list_spans(blocks, spans, row_tokens, lora_slots)


@inline
def _list_spans(blocks: Ints, spans: Ints, row_tokens: Ints, lora_slots: Ints) -> None:
    """Cuts each block where its adapter changes. The base model's rows, whose slot is 0, are in no span."""
    spans[0] = 0
    for index in range(blocks[0]):
        block = blocks + (1 + BLOCK_WORDS * index)
        start = block[0]
        stop = start + block[1]
        for row in range(block[0] + 1, stop + 1):
            slot = lora_slots[row_tokens[start]]
            if row < stop and lora_slots[row_tokens[row]] == slot:
                continue
            if slot:
                span = spans + (1 + SPAN_WORDS * spans[0])
                span[0] = start
                span[1] = row - start
                span[2] = block[2]
                span[3] = slot
                spans[0] += 1
            start = row


@inline
def gather_rows(job: int, jobs: int, x: Floats, out: Floats, row_tokens: Ints, rows: int, size: int) -> None:
    """out (rows, size) = x[row_tokens]. A job has some rows."""
    start, stop = split_evenly(job, jobs, rows)
    for row in range(start, stop):
        source = x + row_tokens[row] * size
        for i in range(size):
            out[row * size + i] = source[i]


@inline
def matmul(
    job: int, jobs: int, x: Floats, y: Floats, blocks: Ints, jobs_per_block: int, inputs: int, outputs: int,
    expert_rows: int, panels: Stored, bias: Floats, scale: float,
) -> None:  # fmt: skip
    """A grouped GEMM: `matmul.matmul` for each block, with its expert's weights. A job has some of a block's panels.

    expert_rows  the rows of the packed matrix from one expert's first to the next one's, a multiple of PANEL
    """
    if job // jobs_per_block >= blocks[0]:
        return
    block = blocks + (1 + BLOCK_WORDS * (job // jobs_per_block))
    skipped = block[2] * expert_rows
    dense.matmul(
        job % jobs_per_block, jobs_per_block, x + block[0] * inputs, y + block[0] * outputs, block[1], inputs, outputs,
        1, panels + skipped * inputs, bias + skipped if is_given(bias) else bias, scale,
    )  # fmt: skip


@inline
def quantized_matmul(
    job: int, jobs: int, x: Floats, y: Floats, blocks: Ints, jobs_per_block: int, inputs: int, outputs: int,
    expert_rows: int, codes: Stored, bias: Floats, scales: Floats, zero_points: Bytes, levels: Floats,
    group_ends: Ints, groups: int,
) -> None:  # fmt: skip
    """As `matmul`, with `quantized.matmul`."""
    if job // jobs_per_block >= blocks[0]:
        return
    block = blocks + (1 + BLOCK_WORDS * (job // jobs_per_block))
    skipped = block[2] * expert_rows
    quantized.matmul(
        job % jobs_per_block, jobs_per_block, x + block[0] * inputs, y + block[0] * outputs, block[1], inputs, outputs,
        1, codes + skipped // PANEL * (inputs // RUN) * run_bytes(codes), bias + skipped if is_given(bias) else bias,
        scales + skipped * groups, zero_points + skipped * groups, levels, group_ends, groups,
    )  # fmt: skip


@inline
def add_lora(
    job: int, jobs: int, x: Floats, y: Floats, spans: Ints, inputs: int, outputs: int, first_module: int,
    projections: int, max_rows: int, max_rank: int,
    pool: Stored, page_table: Ints, max_pages: int, page_shift: int, width: int, module_table: Ints, modules: int,
) -> None:  # fmt: skip
    """`lora.add_lora` with each span's own expert, whose tiles follow those of the one before. A job has some spans.

    x  (rows, inputs)
    y  (rows, projections * outputs)
    """
    low = stack_floats(max_rows * (max_rank + RANKS_AT_ONCE))
    row_starts = stack_longs(max_rank)
    y_stride = projections * outputs
    start, stop = split_evenly(job, jobs, spans[0])
    for index in range(start, stop):
        span = spans + (1 + SPAN_WORDS * index)
        first_row = span[0]
        rows = span[1]
        expert = span[2]
        slot = span[3]
        adapter = PagedAdapter(pool, page_table + slot * max_pages, page_shift, width)
        shrunk_tile = -1  # the first tile of the A that `low` is from. The gate and up may share theirs
        for projection in range(projections):
            entry = module_table + 3 * (slot * modules + first_module + projection)
            rank = entry[2]
            if not rank:
                continue
            low_stride = ceil_div(rank, RANKS_AT_ONCE) * RANKS_AT_ONCE
            a = PagedMatrix(entry[0] + expert * rank * ceil_div(inputs, width), rank, inputs)
            b = PagedMatrix(entry[1] + expert * rank * ceil_div(outputs, width), rank, outputs)
            if a.first_tile != shrunk_tile:
                shrink(x + first_row * inputs, rows, adapter, a, low, low_stride)
                shrunk_tile = a.first_tile
            span_y = y + (first_row * y_stride + projection * outputs)
            expand(low, low_stride, rows, adapter, b, span_y, y_stride, row_starts)


@inline
def activate_clamped(
    job: int, jobs: int, gate_up: Floats, out: Floats, rows: int, size: int, alpha: float, limit: float
) -> None:
    """`Activation.CLAMPED`, from (rows, 2 * size) to (rows, size). It overwrites `gate_up`, and keeps any NaN."""
    start, stop = split_evenly(job, jobs, rows)
    for row in range(start, stop):
        gates = gate_up + row * 2 * size
        ups = gates + size
        for i in range(2 * size):
            gates[i] = limit if gates[i] > limit else gates[i]
        for i in range(size):
            ups[i] = -limit if ups[i] < -limit else ups[i]
        for column in range(0, size, PANEL):
            gate = load_masked(gates + column, PANEL, size - column)
            up = load_masked(ups + column, PANEL, size - column)
            store_masked(out + (row * size + column), times_sigmoid(gate, gate * alpha) * (up + 1.0), size - column)


@inline
def combine(
    job: int, jobs: int, y: Floats, out: Floats, pair_rows: Ints, weights: Floats, tokens: int, size: int, top_k: int,
    shared: Floats, shared_gate: Floats,
) -> None:  # fmt: skip
    """out = the weighted sum of each token's rows of y, plus sigmoid(shared_gate) * shared. A job has some tokens.

    out          (tokens, size)
    shared       (tokens, size), or null
    shared_gate  (tokens,), or null for a factor of 1
    """
    start, stop = split_evenly(job, jobs, tokens)
    for token in range(start, stop):
        factor = np.float32(1)
        if is_given(shared_gate):
            factor = reduce_sum(times_sigmoid(splat(1, 1), splat(shared_gate[token], 1)))
        for column in range(0, size, PANEL):
            total = splat(0, PANEL)
            if is_given(shared):
                total = load_masked(shared + (token * size + column), PANEL, size - column) * factor
            for pair in range(token * top_k, (token + 1) * top_k):
                total = total + load_masked(y + (pair_rows[pair] * size + column), PANEL, size - column) * weights[pair]
            store_masked(out + (token * size + column), total, size - column)
