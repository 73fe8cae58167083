"""Requests and errors are counted under the name that they use, whichever weights that name has."""

from array import array

import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.adapters.registry import AdapterRegistry, ResolvedAdapter
from lorafleet_router.adapters.traffic import AdapterTraffic
from lorafleet_router.scheduler.core import Scheduler
from lorafleet_router.scheduler.sequence import Adapter, Sequence
from lorafleet_router.text.chat_config import ChatConfig

FOLDER = 1
HUB = 2
SHARED = Adapter("shared weights", 1)


@pytest.fixture
def scheduler():
    """It has one row."""
    return Scheduler(pb.Capacity(rows=1, blocks=8, block_tokens=16, pages=4, slots=4, prefill_tokens=16, context=64))


@pytest.fixture
def registry(scheduler):
    return AdapterRegistry(scheduler)


@pytest.fixture
def traffic(registry, scheduler):
    """All these names have the same weights, and have been used in this order."""
    traffic = AdapterTraffic(registry, scheduler, page_bytes=1, hub_source=HUB)
    for name, source in (("one", FOLDER), ("copy", FOLDER), ("org/local", FOLDER), ("org/remote", HUB)):
        resolved = ResolvedAdapter(
            version=registry.add_version(name, pb.PrepareReply(digest=SHARED.digest, pages=SHARED.pages)),
            chat_config=ChatConfig(template=None, special_tokens={}, end_tokens=frozenset(), vocab=8),
            stamp="",
            sources=(source,),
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


def test_a_name_that_is_no_longer_listed_is_left_out_unless_it_still_matters(traffic, registry):
    assert traffic.used_names(listed=None).others == ["org/remote", "org/local", "copy", "one"]
    assert traffic.used_names(listed={"one"}).others == ["org/remote", "one"]
    registry.pin("org/local", SHARED.digest)
    with traffic.track("copy", choices=1):
        assert traffic.used_names(listed=set()).others == ["copy", "org/remote", "org/local"]
    traffic.record_error("org/gated", "the Hub failed")
    traffic.record_error("deleted", "its folder has no weights")
    assert traffic.used_names(listed=set()).broken == ["org/gated"]


def test_a_cached_adapter_is_shown_unless_a_whole_listing_could_have_named_it(traffic):
    assert traffic.names_in_use(is_listing_whole=True) == {"org/remote"}
    assert traffic.names_in_use(is_listing_whole=False) == {"one", "copy", "org/local", "org/remote"}


@pytest.mark.parametrize("cause", ["overloaded", "invalid_request"])
def test_load_or_a_clients_mistake_neither_makes_an_adapter_a_failing_one_nor_clears_it(traffic, cause):
    traffic.count_request("one", "generation_failed")
    traffic.count_request("one", cause)
    traffic.count_request("copy", cause)
    assert traffic.used_names(listed=None).failed == {"one": "generation_failed"}
    traffic.count_request("one", "")
    assert traffic.used_names(listed=None).failed == {}
    assert [state["errors"] for state in traffic.describe(["one", "copy"])] == [2, 1]
