"""Fairness in two levels: the tenant that has had the fewest tokens for its weight, then its adapter that has.

The method is the virtual token counter (VTC) of Sheng et al., "Fairness in Serving Large Language Models".
Each queue counts the tokens that it has been served. When a queue with no waiting sequence gets one, its count is
lifted to the level: what a queue with its fair share would have had by now, and no less than the least-served waiting
queue. So idleness earns no credit, and a stream of newcomers cannot keep a busy queue waiting for ever.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, zip_longest
from typing import Generic, TypeVar

from lorafleet_router.scheduler.sequence import Sequence

MAX_DEBT = 4096  # tokens; a count that is further above the level is lowered to this when its queue starts to wait


@dataclass(eq=False)
class FairShare:
    """What one tenant, or one of its adapters, has had and is asking for."""

    served: float = 0  # tokens; a tenant's are divided by its weight
    waiting: int = 0  # sequences, as is the next
    running: int = 0
    ticket: int = -1  # a serial number, which tells its current heap entry from stale ones, and breaks ties by age


S = TypeVar("S", bound=FairShare)


class FairOrder(Generic[S]):
    """Shares that compete with each other, least served first: all tenants, or the adapters of one tenant."""

    def __init__(self, kind: type[S]) -> None:
        self.members: dict[str, S] = {}
        # Serving a member leaves its entry too low; `head` corrects entries as it meets them.
        self._heap: list[tuple[float, int, S]] = []
        self._kind = kind
        self._tickets = count()
        self._level = 0.0

    def add(self, name: str) -> S:
        """Counts one more waiting sequence. A member that had none wakes up, and is raised to the level."""
        if not (member := self.members.get(name)):
            member = self.members[name] = self._kind()
        if not member.waiting:
            self._level = max([self._level, *(first.served for first in self.head(1))])
            member.served = min(max(member.served, self._level), self._level + MAX_DEBT)
        self.count(name, waiting=1)
        return member

    def count(self, name: str, waiting: int = 0, running: int = 0) -> None:
        """Adds to a member's counts. One that is left with no sequence is forgotten."""
        member = self.members[name]
        if waiting > 0 and not member.waiting:
            if len(self._heap) > 2 * len(self.members) + 64:  # mostly entries of cancelled requests
                self._heap = sorted((m.served, m.ticket, m) for m in self.members.values() if m.waiting)
            member.ticket = next(self._tickets)
            heapq.heappush(self._heap, (member.served, member.ticket, member))
        member.waiting += waiting
        member.running += running
        if not member.waiting and not member.running:
            del self.members[name]

    def charge(self, name: str, tokens: float) -> S:
        member = self.members[name]
        member.served += tokens
        self._level += tokens / len(self.members)
        return member

    def head(self, limit: int) -> list[S]:
        """The least-served members that are waiting, in order."""
        found: list[tuple[float, int, S]] = []
        while self._heap and len(found) < limit:
            entry = heapq.heappop(self._heap)
            served, ticket, member = entry
            if ticket != member.ticket or not member.waiting:
                continue
            if served == member.served:
                found.append(entry)
            else:
                heapq.heappush(self._heap, (member.served, ticket, member))
        for entry in found:
            heapq.heappush(self._heap, entry)
        return [member for _, _, member in found]


@dataclass(eq=False)
class AdapterQueue(FairShare):
    """One tenant's sequences for one adapter, first come, first served."""

    sequences: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)  # those that wait
    # Since its last admission:
    passed: int = 0  # sequences that were admitted although they were behind it
    stalled: int = 0  # steps that it spent at the front, short of a row, blocks or pages

    @property
    def first(self) -> Sequence:
        return next(iter(self.sequences.values()))


@dataclass(eq=False)
class TenantQueues(FairShare):
    """One tenant's queues, by their adapter's digest."""

    adapters: FairOrder[AdapterQueue] = field(default_factory=lambda: FairOrder(AdapterQueue))


class FairQueues:
    """Every sequence's queue, and the order in which the queues are served."""

    def __init__(self) -> None:
        self.tenants = FairOrder(TenantQueues)

    def of(self, sequence: Sequence) -> AdapterQueue:
        return self.tenants.members[sequence.tenant].adapters.members[sequence.adapter.digest]

    def for_adapter(self, digest: str) -> Iterator[AdapterQueue]:
        return filter(None, (tenant.adapters.members.get(digest) for tenant in self.tenants.members.values()))

    def waiting(self) -> Counter[str]:
        """Sequences, by their adapter's digest."""
        counts = Counter[str]()
        for tenant in self.tenants.members.values():
            counts.update({digest: queue.waiting for digest, queue in tenant.adapters.members.items() if queue.waiting})
        return counts

    def served(self, sequence: Sequence) -> tuple[float, float]:
        """What its tenant has had, and what its adapter has."""
        return self.tenants.members[sequence.tenant].served, self.of(sequence).served

    def lead(self, sequence: Sequence, other: Sequence) -> float:
        """How many more tokens its tenant has had than the other's or, within one tenant, its adapter."""
        tenant_served, adapter_served = self.served(sequence)
        other_tenant_served, other_adapter_served = self.served(other)
        if sequence.tenant == other.tenant:
            return adapter_served - other_adapter_served
        return tenant_served - other_tenant_served

    def add(self, sequence: Sequence, first: bool) -> None:
        queue = self.tenants.add(sequence.tenant).adapters.add(sequence.adapter.digest)
        queue.sequences[sequence.id] = sequence
        queue.sequences.move_to_end(sequence.id, last=not first)

    def start(self, sequence: Sequence) -> None:
        queue = self.of(sequence)
        del queue.sequences[sequence.id]
        queue.passed = 0
        queue.stalled = 0
        self._count(sequence, waiting=-1, running=1)

    def put_back(self, sequence: Sequence) -> None:
        """A running sequence returns to the front of its queue."""
        queue = self.of(sequence)
        queue.sequences[sequence.id] = sequence
        queue.sequences.move_to_end(sequence.id, last=False)
        self._count(sequence, waiting=1, running=-1)

    def remove(self, sequence: Sequence) -> None:
        if self.of(sequence).sequences.pop(sequence.id, None) is None:
            self._count(sequence, waiting=0, running=-1)
        else:
            self._count(sequence, waiting=-1, running=0)

    def charge(self, sequence: Sequence, tokens: int) -> None:
        tenant = self.tenants.charge(sequence.tenant, tokens / sequence.weight)
        tenant.adapters.charge(sequence.adapter.digest, tokens)

    def head(self, limit: int) -> list[Sequence]:
        """The first sequence of each of about `limit` queues: every tenant's best in order, then their next best."""
        tenants = self.tenants.head(limit)
        heads = (tenant.adapters.head(limit // len(tenants)) for tenant in tenants)
        return [queue.first for tier in zip_longest(*heads) for queue in tier if queue]

    def _count(self, sequence: Sequence, waiting: int, running: int) -> None:
        self.tenants.members[sequence.tenant].adapters.count(sequence.adapter.digest, waiting, running)
        self.tenants.count(sequence.tenant, waiting, running)
