"""What the scheduler is given, and what it gives back."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from lorafleet_proto import shard_pb2 as pb


class Adapter(NamedTuple):
    digest: str
    pages: int


BASE = Adapter("", 0)


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    adapter: Adapter
    tokens: "array[int]"  # the prompt, then each token that a result has confirmed
    max_length: int
    sampling: pb.Sampling
    end_tokens: frozenset[int]
    adapter_start: int = 0  # earlier positions are the base model's
    tenant: str = ""
    weight: float = 1  # the tenant's share
    rules: pb.Rules | None = None
    scores: pb.Scores | None = None  # if given, this is filled with the prompt's logprobs before the first token
    block_hashes: list[bytes] = field(default_factory=list)  # of its full blocks, as far as they have been needed
    cached_tokens: int | None = None  # what the prefix cache saved when it first ran
    crashes: int = 0  # shards that died in its steps since its last good decode


@dataclass(slots=True, eq=False)
class Allocation:
    """All that a running sequence holds. A new admission is a new grant, so a stale result finds its own revoked."""

    sequence: Sequence
    row: int
    slot: int
    blocks: list[int]
    prefill_end: int  # the sequence's length when it was admitted
    scheduled: int  # positions that are cached, or in a step that has been sent
    published: int  # leading blocks that have been offered to the prefix cache
    charged: int  # leading tokens that were cached, or that count against its queue
    sent_blocks: int = 0

    @property
    def has_yielded(self) -> bool:
        return len(self.sequence.tokens) > self.prefill_end

    @property
    def decodes(self) -> bool:
        """Past its prompt, and the token in flight, if any, is not its last."""
        return self.prefill_end <= self.scheduled < self.sequence.max_length - 1


@dataclass(slots=True)  # much quicker to make than a named tuple
class SequenceOutput:
    sequence: int
    token: int
    logprob: float
    top: pb.TopLogprobs | None
    finish: str | None  # "stop" for an end token, or "length"


class Failure(NamedTuple):
    sequence: int
    reason: str
