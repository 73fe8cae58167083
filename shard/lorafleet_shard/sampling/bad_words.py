"""Bad words of several tokens: a word's last token is forbidden when the answer so far ends with its other tokens.

The comparison runs on the device, for all rows at once, since the host does not yet know a row's last token.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.platform.device import Device
from lorafleet_shard.segments import Ints, segment_offsets

NO_TOKEN = -1  # equals no token of any row


class BadWords:
    """One row's bad words. A word's prefix is all its tokens but the last, and the prefixes lie end to end."""

    def __init__(self, rules: pb.Rules) -> None:
        tokens = np.array(rules.bad_word_tokens[:], np.int64)
        lengths = np.array(rules.bad_word_lengths[:], np.int64)
        last_indices = lengths.cumsum() - 1
        prefix_lens = lengths - 1
        self.prompt_tokens = rules.prompt_tokens
        self.last_tokens = tokens[last_indices]
        self.prefix_tokens = np.delete(tokens, last_indices)
        # For each of `prefix_tokens`: its word, and how far from the end of the answer it would stand. 1 is last.
        self.word_indices = np.arange(len(lengths)).repeat(prefix_lens)
        self.distances = prefix_lens.repeat(prefix_lens) - segment_offsets(prefix_lens)


class BadWordsRow(NamedTuple):
    """A row that has bad words, in one step."""

    words: BadWords
    logits_row: int
    batch_row: int
    seq_len: int  # the tokens that it has so far


def forbid_bad_words(logits: Tensor, token_ids: Tensor, rows: Iterable[BadWordsRow], device: Device) -> None:
    """Gives minus infinity to each token that would complete a word. `token_ids` is (batch rows, positions)."""
    comparisons: list[Ints] = []  # each is (3, prefix tokens)
    last_logits: list[Ints] = []  # for each word, the place of its last token in the flattened logits
    num_words = 0
    for words, logits_row, batch_row, seq_len in rows:
        positions = seq_len - words.distances
        expected = np.where(positions >= words.prompt_tokens, words.prefix_tokens, NO_TOKEN)  # the prompt never counts
        flat_positions = batch_row * token_ids.shape[1] + positions.clip(0)
        comparisons.append(np.stack([flat_positions, expected, num_words + words.word_indices]))
        last_logits.append(logits_row * logits.shape[1] + words.last_tokens)
        num_words += len(words.last_tokens)

    places, prefix_tokens, word_indices = device.upload(np.concatenate(comparisons, axis=1))
    differs = token_ids.view(-1).index_select(0, places) != prefix_tokens
    differences = logits.new_zeros(num_words).index_add_(0, word_indices, differs.float())
    biases = torch.where(differences == 0, -torch.inf, 0.0)
    logits.view(-1).index_add_(0, device.upload(np.concatenate(last_logits)), biases)
