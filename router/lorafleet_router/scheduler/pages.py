"""Allocates the device's adapter pool: a LoRA slot for each adapter, and as many equal pages as it needs."""

from collections import OrderedDict
from dataclasses import dataclass

from lorafleet_proto import BASE_SLOT
from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.scheduler.sequence import BASE, Adapter


@dataclass(slots=True)
class ResidentAdapter:
    """An adapter in the pool. It is loading, or held by running sequences, or idle."""

    slot: int
    pages: list[int]
    holders: int = 0


class PageAllocator:
    """Knows adapters only by digest. Idle ones stay in the pool, and the least recently used is evicted first."""

    def __init__(self, count: int, slots: int) -> None:
        self.count = count
        self.in_use = 0  # pages that could not be evicted now
        self.revision = object()  # replaced whenever the set of ready adapters changes, for those who cache it
        self.loading: set[str] = set()
        # The base takes no page, and its one lasting holder keeps it from ever being idle.
        self.resident = {BASE.digest: ResidentAdapter(BASE_SLOT, [], holders=1)}
        self._free = list(range(count - 1, -1, -1))
        self._slots = list(range(slots, 0, -1))
        self._idle: OrderedDict[str, None] = OrderedDict()  # least recently used first

    @property
    def adapter_count(self) -> int:
        return len(self.resident) - 1  # without the base

    @property
    def taken(self) -> int:
        """The pages of all adapters in the pool, idle ones too."""
        return self.count - len(self._free)

    @property
    def estimated_capacity(self) -> int:
        """How many adapters the pool holds at once, if others are the size of those in it now."""
        more = len(self._free) * self.adapter_count // self.taken if self.taken else self.count
        return self.adapter_count + min(len(self._slots), more)

    def is_ready(self, digest: str) -> bool:
        return digest in self.resident and digest not in self.loading

    def reserve(self, adapter: Adapter, spared: set[str], pinned: set[str]) -> tuple[pb.Load, int] | None:
        """The load to send and the number of adapters evicted for it. Evicts nothing unless that makes room.

        The `spared` are never evicted. The `pinned` give way only to an adapter that could never fit beside them,
        which would otherwise wait for ever.
        """
        pinned_sizes = [len(self.resident[digest].pages) for digest in pinned if digest in self.resident]
        all_slots = len(self._slots) + self.adapter_count
        if sum(pinned_sizes) + adapter.pages <= self.count and len(pinned_sizes) < all_slots:
            spared = spared | pinned
        victims: list[str] = []
        pages = len(self._free)
        idle = (digest for digest in self._idle if digest not in spared)
        while pages < adapter.pages or not (self._slots or victims):
            if (digest := next(idle, None)) is None:
                return None
            victims.append(digest)
            pages += len(self.resident[digest].pages)
        for digest in victims:
            self.evict(digest)
        resident = ResidentAdapter(self._slots.pop(), sorted(self._free.pop() for _ in range(adapter.pages)))
        self.resident[adapter.digest] = resident
        self.loading.add(adapter.digest)
        self.in_use += adapter.pages
        return pb.Load(digest=adapter.digest, slot=resident.slot, pages=resident.pages), len(victims)

    def evict(self, digest: str) -> None:
        """Does nothing unless the adapter is idle."""
        if digest in self._idle:
            del self._idle[digest]
            self._remove(digest)

    def finish_load(self, digest: str, succeeded: bool) -> None:
        self.loading.remove(digest)
        self.revision = object()
        self.in_use -= len(self.resident[digest].pages)
        if succeeded:
            self._idle[digest] = None
        else:
            self._remove(digest)

    def hold(self, digest: str) -> int:
        """Keeps the adapter from being evicted. Returns its slot."""
        if digest in self._idle:
            del self._idle[digest]
            self.in_use += len(self.resident[digest].pages)
        self.resident[digest].holders += 1
        return self.resident[digest].slot

    def release(self, digest: str) -> None:
        self.resident[digest].holders -= 1
        if not self.resident[digest].holders:
            self._idle[digest] = None
            self.in_use -= len(self.resident[digest].pages)

    def _remove(self, digest: str) -> None:
        resident = self.resident.pop(digest)
        self.revision = object()
        self._free += resident.pages
        self._slots.append(resident.slot)
