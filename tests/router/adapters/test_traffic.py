"""Running and waiting requests are counted under the name that they use, whichever weights that name has."""

from array import array

import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.adapters.registry import AdapterRegistry, ResolvedAdapter
from lorafleet_router.adapters.traffic import AdapterTraffic
from lorafleet_router.scheduler.core import Scheduler
from lorafleet_router.scheduler.sequence import Adapter, Sequence
from lorafleet_router.text.chat_config import ChatConfig

SHARED = Adapter("shared weights", 1)


@pytest.fixture
def scheduler():
    """It has one row."""
    return Scheduler(pb.Capacity(rows=1, blocks=8, block_tokens=16, pages=4, slots=4, prefill_tokens=16, context=64))


@pytest.fixture
def traffic(scheduler):
    """`one` and `copy` have the same weights, and both have been used."""
    registry = AdapterRegistry(scheduler)
    traffic = AdapterTraffic(registry, scheduler, page_bytes=1)
    for name in ("one", "copy"):
        resolved = ResolvedAdapter(
            version=registry.add_version(name, pb.PrepareReply(digest=SHARED.digest, pages=SHARED.pages)),
            chat_config=ChatConfig(template=None, special_tokens={}, end_tokens=frozenset(), vocab=8),
            stamp="",
            sources=(1,),
        )
        registry.set_current(name, resolved)
        traffic.record_use(name, resolved, is_current=True)
    return traffic


def sequence(number):
    return Sequence(number, SHARED, array("i", [1]), max_length=9, sampling=pb.Sampling(), end_tokens=frozenset())


def counts(traffic):
    return [(state["running"], state["waiting"]) for state in traffic.describe(["one", "copy"])]


def test_each_choice_is_counted_from_its_arrival_to_its_end(traffic, scheduler):
    with traffic.track("one", choices=3) as request:
        assert counts(traffic) == [(0, 3), (0, 0)]

        request.groups = [[sequence(0), sequence(1), sequence(2)]]
        scheduler.submit(request.groups[0][0])
        scheduler.next_step()
        assert counts(traffic) == [(0, 3), (0, 0)]
        assert traffic.names_awaited() == {"one"}

        scheduler.adapter_ready(pb.LoadResult(digest=SHARED.digest))
        scheduler.next_step()
        assert counts(traffic) == [(1, 2), (0, 0)]

        scheduler.shards_lost("a crash")
        assert counts(traffic) == [(0, 3), (0, 0)]

        scheduler.cancel(0)
        assert counts(traffic) == [(0, 2), (0, 0)]
    assert counts(traffic) == [(0, 0), (0, 0)]
