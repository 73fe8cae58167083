"""Finds, by bisection, the sequence that keeps crashing shards."""

from lorafleet_router.scheduler.sequence import Sequence

CRASHES_BEFORE_TRIAL = 2


class CrashBisector:
    """Keeps the suspects in groups, of which only the first may run. A crash halves it; a good decode clears one."""

    def __init__(self) -> None:
        self.groups: list[list[Sequence]] = []

    def crashed(self, involved: list[Sequence]) -> Sequence | None:
        """Takes the sequences that had work in the shard. Returns the one that has crashed it all alone, if any."""
        if not involved:
            return None
        if self.groups:
            if len(self.groups[0]) == 1:
                return self.groups[0][0]
            involved = self.groups.pop(0)
        else:
            for sequence in involved:
                sequence.crashes += 1
            if max(sequence.crashes for sequence in involved) < CRASHES_BEFORE_TRIAL:
                return None
        half = len(involved) // 2
        self.groups[:0] = [group for group in (involved[:half], involved[half:]) if group]
        return None

    def clear(self, sequence: Sequence) -> None:
        """The sequence is no longer a suspect."""
        sequence.crashes = 0
        if self.groups:
            groups = ([other for other in group if other is not sequence] for group in self.groups)
            self.groups = [group for group in groups if group]
