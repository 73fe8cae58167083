"""A histogram that is cheap to add to and to read. Only the event loop touches it, so it has no lock."""

from bisect import bisect_left

# The buckets' upper bounds: for most times, for the time between two tokens, and for batch sizes.
SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 300, 900)
TOKEN_SECONDS = (0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5)
ROWS = tuple(1 << n for n in range(11))


class Histogram:
    """Counts values in buckets, as Prometheus does: a bucket takes those up to and including its bound."""

    def __init__(self, bounds: tuple[float, ...] = SECONDS) -> None:
        self.bounds = bounds
        self.sum = 0.0
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last is for what exceeds every bound

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value
