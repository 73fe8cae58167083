"""Events in, steps out. No clock, socket or task, so that a simulation can drive it.

A sequence waits in its adapter's queue or runs under a grant. The rules:

1. A row, blocks for all known tokens and a hold on the adapter's pages are granted together or
   not at all. A waiting sequence holds nothing, whether it is new or pre-empted.
2. What is freed accumulates for the waiter at the front, which others pass only a bounded number
   of times. If it stalls for PATIENCE steps, the most-served adapter is pre-empted.
3. A sequence is not pre-empted before it has yielded a token, so every admission makes progress.
4. `_end` alone ends a sequence, and `_free` alone returns what it held.
5. Only adapters near the head of the order are loaded, and never in place of one ahead of them.
6. Two steps are in flight. The shard applies them in order, so a row, block or page may be handed
   on while an earlier step still uses it. Only results add tokens or publish blocks.
7. A load is copied beside the steps. It waits for those in flight unless it is marked `unread`.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from lorafleet_proto import LAST_SAMPLED
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.scheduler.blocks import BlockAllocator
from lorafleet_router.scheduler.crash_bisector import CrashBisector
from lorafleet_router.scheduler.pages import PageAllocator
from lorafleet_router.scheduler.queues import FairQueues
from lorafleet_router.scheduler.sequence import BASE, Allocation, Failure, Sequence, SequenceOutput

STEPS_IN_FLIGHT = 2
LOOKAHEAD = 16  # queues
PATIENCE = 128  # steps
MAX_LEAD = 1024  # tokens


@dataclass
class SchedulerStats:
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    adapter_loads: int = 0
    adapter_evictions: int = 0


class InFlightStep(NamedTuple):
    step: int
    entries: list[tuple[Allocation, int]]  # each with the position after its last token


class Scheduler:
    def __init__(self, capacity: pb.Capacity) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.running: dict[int, Allocation] = {}  # oldest first
        self.in_flight: deque[InFlightStep] = deque()
        self.queues = FairQueues()
        self.totals = SchedulerStats()
        self.pinned: set[str] = set()  # digests
        self._bisector = CrashBisector()
        self._epoch = self._step = 0
        self.resize(capacity)

    # Events

    def submit(self, sequence: Sequence, first: bool = False) -> None:
        """Admission has checked that it fits. With `first`, it goes to the front of its adapter's queue."""
        self.sequences[sequence.id] = sequence
        self.queues.add(sequence, first)

    def cancel(self, sequence_id: int) -> None:
        if sequence := self.sequences.get(sequence_id):
            self._end(sequence)

    def adapter_ready(self, result: pb.LoadResult) -> list[Failure]:
        self.pages.finish_load(result.digest, succeeded=not result.error)
        queues = self.queues.for_adapter(result.digest) if result.error else ()
        doomed = [sequence for queue in queues for sequence in queue.sequences.values()]
        return [self._fail(sequence, f"the adapter could not be loaded: {result.error}") for sequence in doomed]

    def step_done(self, result: pb.StepResult) -> list[SequenceOutput | Failure]:
        if result.epoch != self._epoch:
            return []
        sent = self.in_flight.popleft()
        if result.step != sent.step:
            raise RuntimeError(f"expected the result of step {sent.step}, and got that of step {result.step}")
        # A message is slow to read item by item, so it is copied out first.
        ids = result.sequences[:]
        tokens = dict(zip(ids, result.tokens[:], strict=True))
        logprobs = dict(zip(ids, result.logprobs[:], strict=True))
        tops = dict(result.top)
        failures = dict(result.failures)
        outputs = list[SequenceOutput | Failure]()
        size = self.blocks.tokens
        bisector = self._bisector
        confirmed = 0
        for allocation, end in sent.entries:
            sequence = allocation.sequence
            if self.running.get(number := sequence.id) is not allocation:
                continue
            if number in failures:
                outputs.append(self._fail(sequence, failures[number]))
                continue
            if sequence.scores is not None:
                sequence.scores.MergeFrom(result.scores[number])
                if end == len(sequence.tokens):
                    sequence.scores = None
            if allocation.published < end // size:
                self.blocks.publish(sequence, allocation.blocks, allocation.published, end // size)
                allocation.published = end // size
                self._charge(allocation)
            if end == len(sequence.tokens):
                sequence.tokens.append(token := tokens[number])
                full = end + 1 == sequence.max_length
                if finish := "stop" if token in sequence.end_tokens else "length" if full else None:
                    self._end(sequence)
                elif sequence.crashes or bisector.groups:
                    self._acquit(allocation)
                outputs.append(
                    SequenceOutput(number, token, logprobs[number], tops.get(number) if tops else None, finish)
                )
                confirmed += 1
        self.totals.generated_tokens += confirmed
        return outputs

    def shards_lost(self, cause: str) -> list[Failure]:
        """Everything on the device is gone. Running sequences wait again, to replay their confirmed tokens."""
        involved = [g.sequence for sent in self.in_flight for g, _ in sent.entries if g.sequence.id in self.running]
        involved += [queue.first for digest in sorted(self.pages.loading) for queue in self.queues.for_adapter(digest)]
        culprit = self._bisector.crashed(list(dict.fromkeys(involved)))
        for allocation in reversed(list(self.running.values())):
            self._put_back(allocation)
        self.in_flight.clear()
        self._epoch += 1
        self.resize(self.capacity)
        reason = f"the shard failed again when this request ran alone: {cause}"
        return [self._fail(culprit, reason)] if culprit else []

    def resize(self, capacity: pb.Capacity) -> list[Failure]:
        """Starts with empty ledgers; nothing may be running."""
        self.capacity = capacity
        self.blocks = BlockAllocator(capacity.blocks, capacity.block_tokens)
        self.pages = PageAllocator(capacity.pages, capacity.slots)
        self._rows = list(range(capacity.rows - 1, -1, -1))
        return [
            self._fail(sequence, "the shard restarted with less memory, and this request no longer fits")
            for sequence in list(self.sequences.values())
            if sequence.max_length > capacity.context or sequence.adapter.pages > capacity.pages
        ]

    # Steps

    def next_step(self, even_empty: bool = False) -> pb.StepRequest | None:
        # A suspect's step runs alone, so that a crash can be pinned on it.
        if len(self.in_flight) >= (1 if self._bisector.groups else STEPS_IN_FLIGHT):
            return None
        step = pb.StepRequest(epoch=self._epoch, step=self._step)
        self._grow()
        blocked = self._admit(step)
        entries = self._fill(step)
        if not (entries or step.loads or even_empty):
            return None
        if entries:
            self.totals.steps += 1
            if blocked:
                self.queues.of(blocked).stalled += 1
        self.in_flight.append(InFlightStep(self._step, entries))
        self._step += 1
        return step

    def _grow(self) -> None:
        """A block for each sequence that is about to pass the end of its last one."""
        size = self.blocks.tokens
        at_edge = [g for g in self.running.values() if not g.scheduled % size]
        for allocation in [g for g in at_edge if g.scheduled == len(g.blocks) * size and g.decodes]:
            while allocation.sequence.id in self.running and not self.blocks.available:
                if not self._preempt(list(self.running.values())):
                    return  # a result in flight will allow it
            if allocation.sequence.id in self.running:
                allocation.blocks.append(self.blocks.take())

    def _admit(self, step: pb.StepRequest) -> Sequence | None:
        """Admits while the step has room for prompt tokens. Returns the front waiter if it lacks something else."""
        if len(self.sequences) == len(self.running):
            return None
        prefilling = [g.prefill_end - g.scheduled for g in self.running.values() if g.scheduled < g.prefill_end]
        room = self.capacity.prefill_tokens - sum(prefilling)
        while (order := self._load_adapters(step)) and room > 0:
            if allocation := next(filter(None, map(self._allocate, self._candidates(order))), None):
                room -= allocation.prefill_end - allocation.scheduled
                for waiter in order[: order.index(allocation.sequence)]:
                    self.queues.of(waiter).passed += 1
            elif not self._make_way(order[0]):
                return order[0]
        return None

    def _load_adapters(self, step: pb.StepRequest) -> list[Sequence]:
        """Starts loads for the head of the order, and returns that head without those that are loading."""
        if self._bisector.groups:
            near = [sequence for sequence in self._bisector.groups[0] if sequence.id not in self.running]
        else:
            near = self.queues.head(LOOKAHEAD)
        ahead: set[str] = set()
        for sequence in near:
            if sequence.adapter.digest not in self.pages.resident:
                if not (reserved := self.pages.reserve(sequence.adapter, ahead, self.pinned)):
                    break
                load, evictions = reserved
                load.unread = not self._evicted_adapter_in_flight()
                step.loads.append(load)
                self.totals.adapter_loads += 1
                self.totals.adapter_evictions += evictions
            ahead.add(sequence.adapter.digest)
        return [sequence for sequence in near if sequence.adapter.digest not in self.pages.loading]

    def _evicted_adapter_in_flight(self) -> bool:
        """Whether a step in flight reads an adapter that has since lost its slot and pages."""
        read = {allocation.sequence.adapter.digest for sent in self.in_flight for allocation, _ in sent.entries}
        return not all(map(self.pages.is_ready, read))

    def _candidates(self, order: list[Sequence]) -> list[Sequence]:
        """Who may start next, best first."""
        front = order[0]
        queue = self.queues.of(order[0])
        candidates = [front]
        if front.adapter is not BASE and not queue.running and queue.passed < self.capacity.rows // 2:
            # An adapter that is in the batch already costs next to nothing more.
            others = (s for s in order if s.adapter is not BASE and self.queues.of(s).running)
            candidates[:0] = [s for s in others if self.queues.lead(s, front) < MAX_LEAD][:1]
        if not self.pages.is_ready(front.adapter.digest):  # it waits for pages, which the base does not take
            candidates += [sequence for sequence in order if sequence.adapter is BASE]
        return candidates

    def _allocate(self, sequence: Sequence) -> Allocation | None:
        if not self._rows or not self.pages.is_ready(sequence.adapter.digest):
            return None
        # A spare block for each running sequence keeps their next tokens from pre-empting this one at once.
        if not (granted := self.blocks.allocate(sequence, spare=len(self.running))):
            return None
        blocks, hits = granted
        length = len(sequence.tokens)
        cached = hits * self.blocks.tokens
        slot = self.pages.hold(sequence.adapter.digest)
        allocation = Allocation(sequence, self._rows.pop(), slot, blocks, length, cached, hits, charged=cached)
        self.running[sequence.id] = allocation
        if sequence.scores is not None:  # a lost shard may have begun them
            sequence.scores.Clear()
        self.queues.start(sequence)
        self._charge(allocation)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self.totals.prompt_tokens += length
            self.totals.cached_tokens += cached
        return allocation

    def _charge(self, allocation: Allocation) -> None:
        """At admission, at each full block and at the end. Charging token by token would slow every step."""
        if owed := len(allocation.sequence.tokens) - allocation.charged:
            self.queues.charge(allocation.sequence, owed)
            allocation.charged += owed

    def _make_way(self, front: Sequence) -> bool:
        """Pre-empts a sequence of a better-served adapter for a waiter that is overdue."""
        queue = self.queues.of(front)
        needs_pages = not self.pages.is_ready(front.adapter.digest)
        if queue.stalled < PATIENCE:
            return False
        rivals = [
            allocation for allocation in self.running.values() if self.queues.lead(allocation.sequence, front) > 0
        ]
        return self._preempt(
            [allocation for allocation in rivals if not (needs_pages and allocation.sequence.adapter is BASE)]
        )

    def _preempt(self, allocations: list[Allocation]) -> bool:
        """Takes the youngest sequence of the most-served adapter."""
        eligible = (allocation for allocation in reversed(allocations) if allocation.has_yielded)
        if victim := max(eligible, key=lambda allocation: self.queues.served(allocation.sequence), default=None):
            self._put_back(victim)
            self.totals.preemptions += 1
        return victim is not None

    def _fill(self, step: pb.StepRequest) -> list[tuple[Allocation, int]]:
        """One token for each decoding sequence, and prompt tokens, oldest sequence first, up to the limit."""
        room = self.capacity.prefill_tokens
        size = self.blocks.tokens
        entries = []
        tokens = list[int]()
        lines = list[Any]()
        for allocation in self.running.values():
            sequence = allocation.sequence
            start = allocation.scheduled
            # This spells out `Allocation.decodes`, to save a call for every row.
            if allocation.prefill_end <= start < sequence.max_length - 1 and start < len(allocation.blocks) * size:
                end = start + 1
                tokens.append(sequence.tokens[start] if start < len(sequence.tokens) else LAST_SAMPLED)
            elif start < allocation.prefill_end and room:
                end = min(allocation.prefill_end, start + room)
                room -= end - start
                tokens += sequence.tokens[start:end]
            else:
                continue
            if allocation.sent_blocks < len(allocation.blocks):
                _describe(allocation, step)
            allocation.scheduled = end
            entries.append((allocation, end))
            lines += allocation.row, start, end - start, end >= allocation.prefill_end
        rows, positions, counts, samples = (lines[column::4] for column in range(4))
        step.MergeFrom(pb.StepRequest(rows=rows, positions=positions, counts=counts, samples=samples, tokens=tokens))
        return entries

    # Endings

    def _acquit(self, allocation: Allocation) -> None:
        """If both its prefill and a decode went well."""
        if len(allocation.sequence.tokens) > allocation.prefill_end + 1:
            self._bisector.clear(allocation.sequence)
            if self._bisector.groups:  # it leaves the shard to the others on trial
                self._put_back(allocation)

    def _fail(self, sequence: Sequence, reason: str) -> Failure:
        self._end(sequence)
        return Failure(sequence.id, reason)

    def _end(self, sequence: Sequence) -> None:
        if allocation := self.running.get(sequence.id):
            self._free(allocation)
        self.queues.remove(sequence)
        self._bisector.clear(sequence)
        del self.sequences[sequence.id]

    def _put_back(self, allocation: Allocation) -> None:
        self._free(allocation)
        self.queues.put_back(allocation.sequence)

    def _free(self, allocation: Allocation) -> None:
        self._charge(allocation)
        del self.running[allocation.sequence.id]
        self._rows.append(allocation.row)
        self.blocks.release(allocation.blocks)
        self.pages.release(allocation.sequence.adapter.digest)


def _describe(allocation: Allocation, step: pb.StepRequest) -> None:
    """Tells the shard what it does not yet know of this row."""
    if not allocation.sent_blocks:
        sequence = allocation.sequence
        scores = allocation.sequence.scores is not None
        step.starts.add(
            row=allocation.row,
            sequence=sequence.id,
            slot=allocation.slot,
            sampling=sequence.sampling,
            adapter_start=sequence.adapter_start,
            rules=sequence.rules,
            scores=scores,
            tokens=sequence.tokens if scores or sequence.rules is not None else None,
        )
    for index in range(allocation.sent_blocks, len(allocation.blocks)):
        step.new_blocks.extend((allocation.row, index, allocation.blocks[index]))
    allocation.sent_blocks = len(allocation.blocks)
