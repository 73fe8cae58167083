"""Changes a row's logits by its rules: penalties, biases, a least length and a grammar.

Penalties read the row's tokens on the device. Only a grammar needs the last token on the host: its
mask is made after the forward pass is launched, so the device works while the host waits and computes.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.platform.device import Device
from lorafleet_shard.sampling.grammars import GrammarState, token_bitmasks
from lorafleet_shard.segments import Ints

TOO_EARLY = -1e30  # for an end token. It is finite, so that a grammar that allows nothing else can still end


class RowProcessors(NamedTuple):
    """What one row's logits processors keep between steps."""

    sequence: int
    rules: pb.Rules
    biased: Ints
    biases: NDArray[np.float32]
    grammar: GrammarState | None


class LogitsProcessors:
    """Applies each row's rules to its logits. A row is `start`ed once, and each token then has `apply` and `record`."""

    def __init__(self, capacity: pb.Capacity, vocab: int, device: Device) -> None:
        self._vocab = vocab
        self._device = device
        self._rows: dict[int, RowProcessors] = {}
        self._tokens = device.zeros(capacity.rows, capacity.context + 1, dtype=torch.int32)
        self._bits = device.upload(1 << np.arange(8, dtype=np.uint8))
        self._unread: tuple[list[tuple[int, GrammarState]], Tensor, torch.cuda.Event | None] | None = None

    def start(self, start: pb.Start) -> None:
        """The tokens so far rebuild all that a row knew before it was pre-empted, or its shard lost."""
        rules = pb.Rules()
        grammar = None
        rules.CopyFrom(start.rules)  # or it would keep the whole step's message alive
        if _penalizes(rules):
            self._device.upload(np.array(start.tokens, np.int32), into=self._tokens[start.row, : len(start.tokens)])
        if rules.grammar.lark:
            grammar = GrammarState(rules, self._vocab)
            grammar.matcher.consume_tokens(start.tokens[rules.prompt_tokens :])
        biased = np.array(rules.biased_tokens, np.int64)
        biases = np.array(rules.biases, np.float32)
        self._rows[start.row] = RowProcessors(start.sequence, rules, biased, biases, grammar)

    def apply(self, logits: Tensor, rows: Ints, lengths: Ints) -> None:
        """In place, on float32. `lengths` says how many tokens each row has."""
        own = [self._rows[row] for row in rows.tolist()]
        if any(_penalizes(one.rules) for one in own):
            self._penalize(logits, rows, lengths, [one.rules for one in own])
        places = []
        amounts = []
        for line, (one, length) in enumerate(zip(own, lengths.tolist(), strict=True)):
            if one.biased.size:
                places.append(one.biased + line * logits.shape[1])
                amounts.append(one.biases)
            if length < one.rules.prompt_tokens + one.rules.min_tokens and one.rules.end_tokens:
                places.append(np.array(one.rules.end_tokens, np.int64) + line * logits.shape[1])
                amounts.append(np.full(len(places[-1]), TOO_EARLY, np.float32))
        if places:
            logits.view(-1).index_add_(0, *(self._device.upload(np.concatenate(part)) for part in (places, amounts)))
        if any(one.rules.HasField("grammar") for one in own):
            self._constrain(logits, own)

    def record(self, rows: Ints, lengths: Ints, lines: Ints, sampled: Tensor) -> dict[int, str]:
        """Takes these lines of the sampled tokens as the rows' next. Returns why any sequence cannot go on."""
        places, index = self._device.upload(np.stack([rows * self._tokens.shape[1] + lengths, lines]))
        tokens = sampled.index_select(0, index)
        self._tokens.view(-1).index_copy_(0, places, tokens.int())
        own = [self._rows[row] for row in rows.tolist()]
        if grammars := [(line, one.grammar) for line, one in enumerate(own) if one.grammar]:
            self._unread = grammars, self._device.download(tokens), self._device.record_event()
        errors = {one.sequence: one.grammar.matcher.get_error() for one in own if one.grammar}
        return {
            sequence: f"the grammar cannot go on: {error.splitlines()[0]}"
            for sequence, error in errors.items()
            if error
        }

    def _penalize(self, logits: Tensor, rows: Ints, lengths: Ints, rules: list[pb.Rules]) -> None:
        """Repetition counts the prompt too, as in Transformers; frequency and presence do not, as at OpenAI."""
        lengths = lengths * [_penalizes(one) for one in rules]  # the others' tokens are not kept
        index, length, prompt = self._device.upload(np.stack([rows, lengths, [one.prompt_tokens for one in rules]]))
        values = [(one.repetition_penalty or 1, one.frequency_penalty, one.presence_penalty) for one in rules]
        repetition, frequency, presence = self._device.upload(np.array(values, np.float32).T)[:, :, None]
        tokens = self._tokens[:, : lengths.max()].index_select(0, index).long()
        positions = torch.arange(tokens.shape[1], device=logits.device)
        known = positions < length[:, None]
        # What lies past a row's end becomes its first token, which then gets the same value several times.
        tokens = torch.where(known, tokens, tokens[:, :1] * known[:, :1])
        generated = (known & (positions >= prompt[:, None])).float()
        counts = torch.zeros_like(logits).scatter_add_(1, tokens, generated).gather(1, tokens)
        seen = logits.gather(1, tokens)
        seen = torch.where(seen > 0, seen / repetition, seen * repetition)
        logits.scatter_(1, tokens, seen.sub_(counts * frequency).sub_(counts.clamp_(max=1).mul_(presence)))

    def _constrain(self, logits: Tensor, own: list[RowProcessors]) -> None:
        if self._unread:
            (grammars, sampled, mark) = self._unread
            self._unread = None
            self._device.wait_event(mark)
            tokens = sampled.tolist()
            for line, grammar in grammars:
                grammar.matcher.consume_token(tokens[line])
        allowed = token_bitmasks([one.grammar for one in own], self._vocab)[:, : -(-logits.shape[1] // 8)]
        banned = (self._device.upload(allowed)[:, :, None] & self._bits).flatten(1) == 0
        logits.masked_fill_(banned[:, : logits.shape[1]], -torch.inf)


def _penalizes(rules: pb.Rules) -> bool:
    return bool(rules.repetition_penalty or rules.frequency_penalty or rules.presence_penalty)
