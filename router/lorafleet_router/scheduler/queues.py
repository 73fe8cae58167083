"""One queue for each adapter, served fewest tokens first (Sheng et al., "Fairness in Serving Large Language Models").

A queue that wakes up starts at the level: what a queue with its fair share would have had by now,
and no less than the least-served waiting queue. So idleness earns no credit, and a stream of
newcomers cannot keep a busy queue waiting for ever.
"""

import heapq
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count

from lorafleet_router.scheduler.sequence import Sequence

MAX_DEBT = 4096  # tokens above the level that a waking queue still answers for


@dataclass(slots=True, eq=False)
class Queue:
    served: float
    waiting: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)
    running: int = 0
    ticket: int = -1  # names its valid heap entry, and breaks ties by age
    # Since its last admission:
    passed: int = 0  # sequences admitted ahead of its turn
    stalled: int = 0  # steps that it spent at the front, short of a row, blocks or pages


class Queues:
    def __init__(self) -> None:
        self.by_digest: dict[str, Queue] = {}
        # Serving a queue leaves its entry too low; `head` corrects entries as it meets them.
        self._heap: list[tuple[float, int, Queue]] = []
        self._tickets = count()
        self._level = 0.0

    def of(self, sequence: Sequence) -> Queue:
        return self.by_digest[sequence.adapter.digest]

    def add(self, sequence: Sequence) -> None:
        queue = self.by_digest.setdefault(sequence.adapter.digest, Queue(self._level))
        if not queue.waiting:
            self._level = max([self._level, *(self.of(first).served for first in self.head(1))])
            queue.served = min(max(queue.served, self._level), self._level + MAX_DEBT)
            self._list(queue)
        queue.waiting[sequence.id] = sequence

    def start(self, sequence: Sequence) -> None:
        queue = self.of(sequence)
        del queue.waiting[sequence.id]
        queue.running += 1
        queue.passed = queue.stalled = 0

    def put_back(self, sequence: Sequence) -> None:
        """A running sequence returns to the front of its queue."""
        queue = self.of(sequence)
        if not queue.waiting:
            self._list(queue)
        queue.running -= 1
        queue.waiting[sequence.id] = sequence
        queue.waiting.move_to_end(sequence.id, last=False)

    def remove(self, sequence: Sequence) -> None:
        queue = self.of(sequence)
        if queue.waiting.pop(sequence.id, None) is None:
            queue.running -= 1
        if not queue.waiting and not queue.running:
            del self.by_digest[sequence.adapter.digest]

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self.by_digest[sequence.adapter.digest].served += tokens
        self._level += tokens / len(self.by_digest)

    def head(self, most: int) -> list[Sequence]:
        """The first sequence of each of the `most` least-served waiting queues, in order."""
        found: list[tuple[float, int, Queue]] = []
        while self._heap and len(found) < most:
            served, ticket, queue = entry = heapq.heappop(self._heap)
            if ticket != queue.ticket or not queue.waiting:
                continue
            if served == queue.served:
                found.append(entry)
            else:
                heapq.heappush(self._heap, (queue.served, ticket, queue))
        for entry in found:
            heapq.heappush(self._heap, entry)
        return [next(iter(queue.waiting.values())) for _, _, queue in found]

    def _list(self, queue: Queue) -> None:
        if len(self._heap) > 2 * len(self.by_digest) + 64:  # mostly entries of cancelled requests
            self._heap = sorted((q.served, q.ticket, q) for q in self.by_digest.values() if q.waiting)
        queue.ticket, queue.passed, queue.stalled = next(self._tickets), 0, 0
        heapq.heappush(self._heap, (queue.served, queue.ticket, queue))
