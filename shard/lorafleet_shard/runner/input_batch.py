"""The shard's record of its rows. It turns a step's message into a batch in which every index is checked."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lorafleet_proto import BASE_SLOT, LAST_SAMPLED, MAX_TOP_LOGPROBS
from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels import BatchMetadata
from lorafleet_shard.segments import Ints, segment_offsets

# What the shard knows of the sequence in one row of the batch.
ROW = np.dtype(
    [
        ("sequence", np.int64),
        ("slot", np.int64),
        ("adapter_start", np.int64),
        ("temperature", np.float32),
        ("top_k", np.int64),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("seed", np.uint64),
        ("logprobs", np.bool_),
        ("top_logprobs", np.int64),
        ("typical_p", np.float32),
        ("has_processors", np.bool_),  # it has penalties, biases, a least length or a grammar
        ("blocks", np.int64),  # how many of the row's blocks are known
        ("valid", np.bool_),
    ]
)


@dataclass(frozen=True)
class ForwardBatch:
    """The input of one forward pass: a step without the entries that failed a check."""

    batch: BatchMetadata
    tokens: Ints  # the token ids, with LAST_SAMPLED where the router does not know one yet
    samples: NDArray[np.bool_]  # for each entry, whether a token is sampled after its last
    failures: dict[int, str]  # why each sequence that was left out has failed


class InputBatch:
    """The state that lasts between steps: for each row, its sequence's adapter, sampling options and KV blocks."""

    def __init__(self, capacity: pb.Capacity, max_blocks_per_row: int, vocab_sizes: Ints) -> None:
        """`vocab_sizes` has each slot's size, and is kept up to date by the pool."""
        self._capacity = capacity
        self._vocab_sizes = vocab_sizes
        self.state = np.zeros(capacity.rows, ROW)
        self._block_table = np.zeros((capacity.rows, max_blocks_per_row), np.int32)

    def update(self, step: pb.StepRequest) -> Ints:
        """Applies the step's starts and new blocks, and returns the (row, index, block) lines that are sound."""
        for start in step.starts:
            s = start.sampling
            valid = 0 <= start.slot <= self._capacity.slots and 0 <= s.top_logprobs <= MAX_TOP_LOGPROBS
            has_processors = start.HasField("rules")
            if valid and (has_processors or start.scores):
                valid = self._has_sound_tokens(start)
            sampling = s.temperature, s.top_k, s.top_p, s.min_p, s.seed, s.logprobs, s.top_logprobs
            self.state[self._known(np.array([start.row]))] = (
                start.sequence,
                start.slot if valid else BASE_SLOT,
                start.adapter_start,
                *sampling,
                s.typical_p,
                has_processors,
                0,
                valid,
            )
        changes = np.array(step.new_blocks[:], np.int64).reshape(-1, 3)
        rows, indexes, blocks = changes.T
        self._known(rows)
        sound = (
            (indexes >= 0) & (indexes < self._block_table.shape[1]) & (blocks > 0) & (blocks <= self._capacity.blocks)
        )
        self.state["valid"][rows[~sound]] = False
        self._block_table[rows[sound], indexes[sound]] = blocks[sound]
        np.maximum.at(self.state["blocks"], rows[sound], indexes[sound] + 1)
        return changes[sound]

    def check(self, step: pb.StepRequest) -> ForwardBatch:
        """A fault in one entry fails its sequence. A message that makes no sense as a whole raises."""
        rows, starts, counts, tokens = (
            np.array(x[:], np.int64) for x in (step.rows, step.positions, step.counts, step.tokens)
        )
        state = self.state.take(self._known(rows))
        if not len(rows) == len(starts) == len(counts) == len(step.samples) == len(set(step.rows)):
            raise ValueError("a step must have one entry for each of its rows")
        most = self._capacity.rows + self._capacity.prefill_tokens
        if (counts < 1).any() or counts.sum() != len(tokens) or len(tokens) > most:
            raise ValueError(f"a step's counts must add up to its {len(tokens)} tokens, and to {most} at most")
        firsts = counts.cumsum() - counts
        room = np.minimum(state["blocks"] * BLOCK_TOKENS, self._capacity.context)
        strange = np.flatnonzero((tokens < LAST_SAMPLED) | (tokens >= self._vocab_sizes[state["slot"]].repeat(counts)))
        faults = {
            "a position is past its blocks or the context": np.flatnonzero((starts < 0) | (starts + counts > room)),
            "a token id is outside the vocabulary": np.searchsorted(firsts, strange, "right") - 1,
            "a block, slot or sampling value is out of range": np.flatnonzero(~state["valid"]),
        }
        failures: dict[int, str] = {}
        order = np.argsort(state["slot"], kind="stable")
        for reason, entries in faults.items():
            if len(entries):
                failures |= dict.fromkeys(state["sequence"][entries].tolist(), reason)
                order = order[~np.isin(order, entries)]

        rows = rows[order]
        starts = starts[order]
        counts = counts[order]
        within = segment_offsets(counts)
        positions = starts.repeat(counts) + within
        blocks = self._block_table[rows.repeat(counts), positions // BLOCK_TOKENS].astype(np.int64)
        slot_mapping = blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS
        lora_slots = state["slot"][order].repeat(counts)
        lora_slots[positions < state["adapter_start"][order].repeat(counts)] = BASE_SLOT
        batch = BatchMetadata(
            rows=rows,
            start_positions=starts,
            query_lens=counts,
            query_start_loc=counts.cumsum() - counts,
            lora_slots=lora_slots,
            positions=positions,
            slot_mapping=slot_mapping,
        )
        samples = np.array(step.samples[:], np.bool_)[order]
        return ForwardBatch(batch, tokens[firsts[order].repeat(counts) + within], samples, failures)

    def _has_sound_tokens(self, start: pb.Start) -> bool:
        rules = start.rules
        tokens = np.concatenate([np.array(x, np.int64) for x in (start.tokens, rules.biased_tokens, rules.end_tokens)])
        fits = 0 < len(start.tokens) <= self._capacity.context and len(rules.biased_tokens) == len(rules.biases)
        return fits and bool(((tokens >= 0) & (tokens < self._vocab_sizes[start.slot])).all())

    def _known(self, rows: Ints) -> Ints:
        if ((rows < 0) | (rows >= len(self.state))).any():
            raise ValueError(f"a step names a row outside the {len(self.state)} that were allocated")
        return rows
