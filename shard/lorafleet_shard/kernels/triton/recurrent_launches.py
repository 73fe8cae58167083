"""Launches the Triton kernels for a recurrent block."""

import torch
import triton
from torch import Tensor

from lorafleet_shard.kernels import LinearOutput, Recurrence
from lorafleet_shard.kernels.triton import recurrent
from lorafleet_shard.kernels.triton.plan import Plan
from lorafleet_shard.kernels.workspace import Workspace

PROGRAM_COLUMNS = 1024  # what one program of the convolution or of the norm takes, if there are so many
SCAN_COLUMNS = 16  # of a head's state, for one program. With few, one long prompt still has many programs
WARP_STATE = 2048  # the elements of a state that one warp holds in its registers


def recur(workspace: Workspace, plan: Plan, qkv: LinearOutput, gates: LinearOutput, recurrence: Recurrence) -> Tensor:
    """`Kernels.recur`, in four launches."""
    shape = recurrence.shape
    histories, states = workspace.states[recurrence.layer]
    convolved = torch.empty_like(qkv.y, dtype=torch.float32)
    tile = min(PROGRAM_COLUMNS, triton.next_power_of_2(shape.channels))
    tiles = triton.cdiv(shape.channels, tile)
    recurrent.convolve[plan.tokens, tiles](
        qkv.y, qkv.delta, convolved, histories, plan.entries, plan.token_entries,
        recurrence.conv_weight, recurrence.conv_bias, CHANNELS=shape.channels, WIDTH=shape.conv_width, TILE=tile,
    )  # fmt: skip
    recurrent.keep_history[plan.max_entries, tiles](
        qkv.y, qkv.delta, histories, plan.entries, CHANNELS=shape.channels, WIDTH=shape.conv_width, TILE=tile
    )

    padded_key_dim = triton.next_power_of_2(shape.key_dim)
    recurrent.scan[triton.cdiv(shape.value_dim, SCAN_COLUMNS), shape.num_value_heads, plan.max_entries](
        convolved, gates.y, gates.delta, states, plan.entries,
        recurrence.decay_rates, recurrence.time_step_bias, recurrence.skip,
        KEY_HEADS=shape.num_key_heads, VALUE_HEADS=shape.num_value_heads,
        KEY_DIM=shape.key_dim, VALUE_DIM=shape.value_dim, PADDED_KEY_DIM=padded_key_dim,
        GATES=gates.y.shape[1], TILE=SCAN_COLUMNS, DELTA_RULE=recurrence.delta_rule,
        num_warps=max(1, padded_key_dim * SCAN_COLUMNS // WARP_STATE),
    )  # fmt: skip

    out = qkv.y.new_empty(plan.tokens, shape.value_size)
    group_size = recurrence.norm_group_size
    padded_group_size = triton.next_power_of_2(group_size)
    groups_per_program = max(1, PROGRAM_COLUMNS // padded_group_size)
    recurrent.gated_norm[plan.tokens, triton.cdiv(shape.value_size // group_size, groups_per_program)](
        convolved, gates.y, gates.delta, recurrence.norm.weight, out, workspace.model_config.rms_norm_eps,
        CHANNELS=shape.channels, GATES=gates.y.shape[1], N=shape.value_size, GROUP=group_size,
        PADDED_GROUP=padded_group_size, TILE=groups_per_program, NORM_FIRST=recurrence.delta_rule,
    )  # fmt: skip
    return out
