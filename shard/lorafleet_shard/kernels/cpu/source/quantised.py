"""Products with quantised weights, which are read where they lie. `codes` describes their panels.

A weight is (its code's value - its group's zero) * its group's scale. `scales` and `zeros` are (panels, groups, PANEL),
and `group_ends` has the input at which each group ends.
"""

from lorafleet_shard.config.quantization import RUN
from lorafleet_shard.kernels.cpu.source.codes import add_run, load_zeros, run_bytes, run_gains, store_run
from lorafleet_shard.kernels.cpu.source.jit import inline
from lorafleet_shard.kernels.cpu.source.matmul import (
    CACHE_LINE,
    FEW_ROWS,
    LEAD_BYTES,
    Rows,
    locate_job,
    multiply_panel,
    store_row,
)
from lorafleet_shard.kernels.cpu.source.pointers import Bytes, Floats, Ints, Stored, is_given, prefetch, stack_floats
from lorafleet_shard.kernels.cpu.source.tiles import PANEL, Tile, add_outer, add_scaled, with_tile
from lorafleet_shard.kernels.cpu.source.vectors import load, splat, store, total

WIDENED_INPUTS = 1024  # of a panel at a time, so that they stay in a core's own cache

Panel = tuple[Stored, Floats, Bytes, Floats, Ints, int]  # codes, scales, zeros, levels, group ends, groups


@inline
def matmul(
    job: int, jobs: int, x: Floats, y: Floats, tokens: int, inputs: int, outputs: int, token_blocks: int,
    codes: Stored, bias: Floats, scales: Floats, zeros: Bytes, levels: Floats, group_ends: Ints, groups: int,
) -> None:  # fmt: skip
    """As `matmul.matmul`. A few tokens meet the codes in registers. More share a float32 copy of a part of a panel."""
    first_panel, last_panel, token, count = locate_job(job, jobs, tokens, outputs, token_blocks)
    is_few = count <= FEW_ROWS
    own_x = (x + token * inputs, inputs)
    scratch = stack_floats(count * (inputs + groups) if is_few else WIDENED_INPUTS * PANEL)
    if is_few:
        _prepare_inputs(own_x, count, scratch, codes, group_ends, groups)
    for number in range(first_panel, last_panel):
        column = number * PANEL
        own_codes = codes + number * (inputs // RUN) * run_bytes(codes)
        panel = (own_codes, scales + groups * column, zeros + groups * column, levels, group_ends, groups)
        own_y = (y + (token * outputs + column), outputs)
        before = (bias + column if is_given(bias) else bias, 0)
        if is_few:
            with_tile(
                _multiply_codes, count, FEW_ROWS, PANEL, (scratch, inputs, own_y, before, outputs - column, panel)
            )
            continue
        for first in range(0, inputs, WIDENED_INPUTS):
            size = min(WIDENED_INPUTS, inputs - first)
            _widen(panel, first, first + size, scratch)
            multiply_panel((own_x[0] + first, inputs), own_y, before, count, outputs - column, scratch, size, 1.0)
            before = own_y


@inline
def _prepare_inputs(x: Rows, tokens: int, prepared: Floats, codes: Stored, group_ends: Ints, groups: int) -> None:
    """For each token: its inputs times the format's gains, then minus the sum of each group's inputs."""
    inputs = x[1]
    for token in range(tokens):
        own = prepared + token * (inputs + groups)
        start = 0
        for group in range(groups):
            sums = splat(0, RUN)
            for first in range(start, group_ends[group], RUN):
                run = load(x[0] + (token * inputs + first), RUN)
                store(own + first, run * run_gains(codes))
                sums = sums + run
            own[inputs + group] = -total(sums)
            start = group_ends[group]


@inline
def _multiply_codes(
    empty: Tile, prepared: Floats, inputs: int, y: Rows, before: Rows, outputs: int, panel: Panel
) -> None:
    """A group adds scale * (sum(x * code) - sum(x) * zero), so the zero and the scale cost nothing for each weight."""
    codes, scales, zeros, levels, group_ends, groups = panel
    stride = inputs + groups
    sums = empty
    start = 0
    for group in range(groups):
        prefetch(scales + (group + 16) * PANEL)
        pair = (add_outer(empty, prepared + (inputs + group), stride, load_zeros(codes, zeros + group * PANEL)), empty)
        for first in range(start, group_ends[group], RUN):
            _fetch_ahead(codes)
            pair = add_run(pair, prepared + first, stride, codes, levels)
            codes = codes + run_bytes(codes)
        scale = load(scales + group * PANEL, PANEL)
        sums = add_scaled(add_scaled(sums, pair[0], scale), pair[1], scale)
        start = group_ends[group]
    for row in range(len(sums)):
        store_row(y, before, row, sums[row], outputs)


@inline
def _widen(panel: Panel, start: int, stop: int, weights: Floats) -> None:
    """weights (stop - start, PANEL) = those that meet these inputs."""
    codes, scales, zeros, levels, group_ends, groups = panel
    begin = start
    for group in range(groups):
        end = min(group_ends[group], stop)
        if begin < end:
            scale = load(scales + group * PANEL, PANEL)
            offset = load_zeros(codes, zeros + group * PANEL) * scale * -1.0
            for first in range(begin, end, RUN):
                own = codes + first // RUN * run_bytes(codes)
                _fetch_ahead(own)
                store_run(weights + (first - start) * PANEL, own, levels, scale, offset)
            begin = end


@inline
def _fetch_ahead(codes: Stored) -> None:
    for line in range(run_bytes(codes) // CACHE_LINE):
        prefetch(codes + (LEAD_BYTES + line * CACHE_LINE))
