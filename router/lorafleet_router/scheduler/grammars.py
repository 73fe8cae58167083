"""Keeps account of the grammars that the shard has compiled. The shard itself never decides to compile or drop one."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

from lorafleet_router.scheduler.sequence import Grammar, Sequence

COMPILED_GRAMMARS = 256  # how many of the most recently used the shard keeps
PREFETCHED = 16  # the sequences at the head of a queue that are checked when its first one lacks its grammar


class GrammarCache:
    """An LRU cache, from a grammar's key to the id under which the shard has it.

    Each compilation has a new id. Compilations and steps travel in different calls, so with a reused id, an eviction
    that was still on its way could remove the grammar's next compilation.
    """

    def __init__(self) -> None:
        self.ids: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self.evicted: list[int] = []  # ids that the next step tells the shard to drop
        self.wanted: list[Sequence] = []  # those whose grammar the step loop must have compiled again
        self._requested: set[bytes] = set()  # the keys that have been in `wanted`, until their compilation ends
        self._last_id = 0
        self._last_lost_id = 0  # a compilation up to this one may have gone to a shard that has since died

    def use(self, grammar: Grammar) -> bool:
        """Whether the shard has the grammar. If so, it becomes the last to be evicted."""
        if grammar.key not in self.ids:
            return False
        self.ids.move_to_end(grammar.key)
        return True

    def want(self, queue: Iterable[Sequence]) -> None:
        """Asks for the missing grammars at the head of a queue, so that they compile side by side."""
        for sequence in islice(queue, PREFETCHED):
            grammar = sequence.grammar
            if grammar and not self.use(grammar) and grammar.key not in self._requested:
                self._requested.add(grammar.key)
                self.wanted.append(sequence)

    def begin_compile(self) -> int:
        """The id for a compilation, which `finish_compile` must end."""
        self._last_id += 1
        return self._last_id

    def finish_compile(self, grammar: Grammar, grammar_id: int, succeeded: bool) -> None:
        if not succeeded or grammar_id <= self._last_lost_id or grammar.key in self.ids:
            self.evicted.append(grammar_id)  # in case the shard has it after all
            return
        self.ids[grammar.key] = grammar_id
        if len(self.ids) > COMPILED_GRAMMARS:
            _, oldest_id = self.ids.popitem(last=False)
            self.evicted.append(oldest_id)

    def finish_request(self, grammar: Grammar) -> None:
        """What `want` asked for has been tried. If the grammar is still missing, it may be asked for again."""
        self._requested.discard(grammar.key)

    def shards_lost(self) -> None:
        self.ids.clear()
        self._last_lost_id = self._last_id
