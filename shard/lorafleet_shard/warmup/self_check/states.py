"""Gives the rows of a step the reference's recurrent states, and compares those that the step leaves.

The reference's `StateWrites` are kept on the host, since the device's budget has no room for them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lorafleet_shard.kernels.workspace import Workspace
from lorafleet_shard.warmup.self_check.recurrence import StateWrites
from lorafleet_shard.warmup.self_check.tolerance import token_errors


class StateEntry(NamedTuple):
    """An entry of a step: the tokens of a reference sequence from `start` up to `end`."""

    slot: int  # in `Workspace.states`
    writes: Mapping[int, StateWrites]  # the sequence's, by layer
    start: int
    end: int


def set_states(workspace: Workspace, entries: Sequence[StateEntry]) -> None:
    """An entry that starts a sequence gets NaN, since the kernels must not read what its slot held before."""
    for slot, writes_by_layer, start, _ in entries:
        for layer, writes in writes_by_layer.items():
            values = writes.states_at(start) if start else (torch.nan, torch.nan)
            for states, value in zip(workspace.states[layer], values, strict=True):
                states[slot] = value


def state_errors(workspace: Workspace, entries: Sequence[StateEntry]) -> dict[int, Tensor]:
    """By layer, (2, tokens): the errors of the convolution's inputs and of the state. A token has its entry's."""
    query_lens = torch.tensor([entry.end - entry.start for entry in entries])

    def in_entry(layer: int, entry: StateEntry) -> Tensor:
        pairs = zip(workspace.states[layer], entry.writes[layer].states_at(entry.end), strict=True)
        return torch.stack([token_errors(kept[entry.slot].cpu().flatten(), right.flatten()) for kept, right in pairs])

    return {
        layer: torch.stack([in_entry(layer, entry) for entry in entries], 1).repeat_interleave(query_lens, 1)
        for layer in entries[0].writes
    }


def rounding_errors(rounded: StateWrites, exact: StateWrites) -> Tensor:
    """As `state_errors` gives for one layer, but of what each token adds."""
    tokens = exact.keys.shape[1]
    inputs = token_errors(rounded.inputs[-tokens:], exact.inputs[-tokens:])
    keys, updates = (
        token_errors(found.transpose(0, 1).flatten(1), expected.transpose(0, 1).flatten(1))
        for found, expected in ((rounded.keys, exact.keys), (rounded.updates, exact.updates))
    )
    return torch.stack([inputs, keys + updates])
