"""The GEMM for weight-only quantisation. The weights stay quantised in memory, and are dequantised as they are used.

A weight is stored as a code of 4 or 8 bits, and stands for (the code's value - its group's zero point) * its group's
scale. A group is a range of inputs. The codes are packed into panels as in `matmul`; `codes` describes their layout.
"""

from typing import NamedTuple

import numpy as np

from lorafleet_shard.config.quantization import RUN
from lorafleet_shard.kernels.cpu.source.codes import add_run, dequantize_run, load_zero_points, run_bytes, run_factors
from lorafleet_shard.kernels.cpu.source.jit import inline
from lorafleet_shard.kernels.cpu.source.matmul import (
    CACHE_LINE,
    FEW_ROWS,
    PREFETCH_BYTES,
    Matrix,
    locate_job,
    multiply_panel,
    store_row,
)
from lorafleet_shard.kernels.cpu.source.pointers import Bytes, Floats, Ints, Stored, is_given, prefetch, stack_floats
from lorafleet_shard.kernels.cpu.source.tiles import PANEL, Tile, add_outer, add_scaled, with_tile
from lorafleet_shard.kernels.cpu.source.vectors import load, reduce_sum, splat, store

SLICE_INPUTS = 1024  # the rows of a panel that are dequantised at a time, few enough to stay in a core's own cache
PREFETCH_GROUPS = 16  # how far ahead scales are prefetched
UNSCALED = np.float32(1)  # as a float64, it would make Numba compile the float32 micro-kernel a second time


class QuantizedPanel(NamedTuple):
    """The weights of PANEL outputs: one panel's part of the arguments of `matmul`."""

    codes: Stored
    scales: Floats  # (groups, PANEL)
    zero_points: Bytes  # (groups, PANEL)
    levels: Floats
    group_ends: Ints
    groups: int


@inline
def matmul(
    job: int, jobs: int, x: Floats, y: Floats, tokens: int, inputs: int, outputs: int, token_blocks: int,
    codes: Stored, bias: Floats, scales: Floats, zero_points: Bytes, levels: Floats, group_ends: Ints, groups: int,
) -> None:  # fmt: skip
    """y = x @ weights.T + bias. The jobs, and the arguments not listed here, are those of `matmul.matmul`.

    Up to FEW_ROWS tokens take a fused path, a GEMV that dequantises in registers. More tokens share the cost: a slice
    of a panel is dequantised into float32 scratch, and the float32 micro-kernel multiplies by that.

    codes        (panels, inputs / RUN, the bytes of a run); its dtype names the format
    scales       (panels, groups, PANEL)
    zero_points  (panels, groups, PANEL) for int4 and int8, and otherwise null
    levels       the lookup table of NF4 or FP4, and otherwise null
    group_ends   (groups,): the input at which each group stops, a multiple of RUN
    """
    first_panel, stop_panel, first_token, token_count = locate_job(job, jobs, tokens, outputs, token_blocks)
    is_fused = token_count <= FEW_ROWS
    x_block = Matrix(x + first_token * inputs, inputs)
    scratch = stack_floats(token_count * (inputs + groups) if is_fused else SLICE_INPUTS * PANEL)
    if is_fused:
        _prepare_inputs(x_block, token_count, scratch, codes, group_ends, groups)
    for panel_index in range(first_panel, stop_panel):
        column = panel_index * PANEL
        panel = QuantizedPanel(
            codes=codes + panel_index * (inputs // RUN) * run_bytes(codes),
            scales=scales + groups * column,
            zero_points=zero_points + groups * column,
            levels=levels,
            group_ends=group_ends,
            groups=groups,
        )
        y_block = Matrix(y + (first_token * outputs + column), outputs)
        addend = Matrix(bias + column if is_given(bias) else bias, 0)
        if is_fused:
            arguments = (scratch, inputs, y_block, addend, outputs - column, panel)
            with_tile(_fused_micro_kernel, token_count, FEW_ROWS, PANEL, arguments)
            continue
        for first in range(0, inputs, SLICE_INPUTS):
            slice_inputs = min(SLICE_INPUTS, inputs - first)
            _dequantize_slice(panel, first, first + slice_inputs, scratch)
            x_slice = Matrix(x_block.data + first, inputs)
            multiply_panel(x_slice, y_block, addend, token_count, outputs - column, scratch, slice_inputs, UNSCALED)
            addend = y_block  # later slices add to what this one wrote


@inline
def _prepare_inputs(x: Matrix, tokens: int, prepared: Floats, codes: Stored, group_ends: Ints, groups: int) -> None:
    """Does the work of the fused path that is the same for all panels.

    `prepared` is (tokens, inputs + groups). A row gets the token's inputs times the format's `run_factors`, followed by
    the negated sum of each group's inputs.
    """
    inputs = x.stride
    for token in range(tokens):
        row = prepared + token * (inputs + groups)
        group_start = 0
        for group in range(groups):
            sums = splat(0, RUN)
            for first in range(group_start, group_ends[group], RUN):
                run = load(x.data + (token * inputs + first), RUN)
                store(row + first, run * run_factors(codes))
                sums = sums + run
            row[inputs + group] = -reduce_sum(sums)
            group_start = group_ends[group]


@inline
def _fused_micro_kernel(
    zeros: Tile, prepared: Floats, inputs: int, y: Matrix, addend: Matrix, outputs: int, panel: QuantizedPanel
) -> None:
    """Multiplies one or two tokens, from `_prepare_inputs`, by a panel of codes.

    A group contributes scale * (sum(x * code) - sum(x) * zero point). So the scale and the zero point are applied once
    for each group, and not to each weight.
    """
    codes, scales, zero_points, levels, group_ends, groups = panel
    stride = inputs + groups
    sums = zeros
    group_start = 0
    for group in range(groups):
        prefetch(scales + (group + PREFETCH_GROUPS) * PANEL)
        negated_sums = prepared + (inputs + group)
        zero_point = load_zero_points(codes, zero_points + group * PANEL)
        group_sums = (add_outer(zeros, negated_sums, stride, zero_point), zeros)  # the two tiles of `add_run`
        for first in range(group_start, group_ends[group], RUN):
            _prefetch_codes(codes)
            group_sums = add_run(group_sums, prepared + first, stride, codes, levels)
            codes = codes + run_bytes(codes)
        scale = load(scales + group * PANEL, PANEL)
        sums = add_scaled(sums, group_sums[0], scale)
        sums = add_scaled(sums, group_sums[1], scale)
        group_start = group_ends[group]
    for row in range(len(sums)):
        store_row(y, addend, row, sums[row], outputs)


@inline
def _dequantize_slice(panel: QuantizedPanel, start: int, stop: int, weights: Floats) -> None:
    """weights (stop - start, PANEL) = the panel's rows from `start` to `stop`, as float32."""
    codes, scales, zero_points, levels, group_ends, groups = panel
    begin = start
    for group in range(groups):
        end = min(group_ends[group], stop)
        if begin < end:
            scale = load(scales + group * PANEL, PANEL)
            offset = load_zero_points(codes, zero_points + group * PANEL) * scale * -1.0
            for first in range(begin, end, RUN):
                run_codes = codes + first // RUN * run_bytes(codes)
                _prefetch_codes(run_codes)
                dequantize_run(weights + (first - start) * PANEL, run_codes, levels, scale, offset)
            begin = end


@inline
def _prefetch_codes(codes: Stored) -> None:
    """Prefetches one run's worth of codes, PREFETCH_BYTES ahead of these."""
    for line in range(run_bytes(codes) // CACHE_LINE):
        prefetch(codes + (PREFETCH_BYTES + line * CACHE_LINE))
