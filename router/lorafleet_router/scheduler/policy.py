"""The scheduler's choices: who may pass the front of the queues, and who is pre-empted. Nothing here changes state.

They follow rules 2 and 3 at the top of core.py.
"""

from collections.abc import Iterable, Reversible

from lorafleet_router.scheduler.pages import PageAllocator
from lorafleet_router.scheduler.queues import FairQueues
from lorafleet_router.scheduler.sequence import BASE, Allocation, Sequence

MAX_STALLED_STEPS = 128  # how long the sequence at the front waits before another is pre-empted for it
MAX_LEAD = 1024  # tokens that an adapter may have had beyond the front one's, and still pass it


def candidates(order: list[Sequence], queues: FairQueues, pages: PageAllocator, max_passes: int) -> list[Sequence]:
    """Who may start next, best first. `max_passes` is how often adapters in the batch may pass the front."""
    front = order[0]
    queue = queues.of(front)
    chosen = [front]
    if front.adapter is not BASE and not queue.running and queue.passed < max_passes:
        # One more sequence of an adapter that is in the batch already costs next to nothing, so it may go first.
        for sequence in order:
            in_batch = sequence.adapter is not BASE and queues.of(sequence).running
            if in_batch and queues.lead(sequence, front) < MAX_LEAD:
                chosen.insert(0, sequence)
                break
    if not pages.is_ready(front.adapter.digest):  # it waits for pages, which the base does not take
        chosen += [sequence for sequence in order if sequence.adapter is BASE]
    return chosen


def rivals(
    front: Sequence, running: Iterable[Allocation], queues: FairQueues, pages: PageAllocator
) -> list[Allocation]:
    """Those that may be pre-empted for the sequence at the front: once it is overdue, the better-served ones."""
    if queues.of(front).stalled < MAX_STALLED_STEPS:
        return []
    better_served = [one for one in running if queues.lead(one.sequence, front) > 0]
    if pages.is_ready(front.adapter.digest):
        return better_served
    return [one for one in better_served if one.sequence.adapter is not BASE]  # the base would free no pages


def victim(allocations: Reversible[Allocation], queues: FairQueues) -> Allocation | None:
    """Which of these, given oldest first, to pre-empt. None if none has yielded a token yet."""
    eligible = (allocation for allocation in reversed(allocations) if allocation.has_yielded)
    return max(eligible, key=lambda allocation: queues.served(allocation.sequence), default=None)
