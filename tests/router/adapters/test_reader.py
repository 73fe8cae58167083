"""Tenants take turns in each queue between an adapter's source and the disk cache."""

import asyncio

import pytest

from lorafleet_router.adapters.reader import LOOK_SLOTS, READ_SLOTS
from lorafleet_shard.__main__ import GRPC_THREADS
from tests.support.adapter_cache import Adapters, FakeExecutor, cancel, run, settle

FLOOD = [f"a{number}" for number in range(LOOK_SLOTS + 50)]


@pytest.mark.parametrize("gates", ["look_gates", "read_gates"])
def test_three_tenants_whose_sources_hang_leave_slots_for_a_fourth(gates):
    async def scenario():
        executor = FakeExecutor()
        adapters = Adapters(executor)
        mended = getattr(executor, gates)["a"] = asyncio.Event()
        stuck = []
        for tenant in "xyz":
            stuck += [adapters.start(name + tenant, tenant) for name in FLOOD]
            await settle()
        assert await adapters.use("b", "other") == "b"
        assert not any(request.done() for request in stuck)
        mended.set()
        await asyncio.gather(*stuck)

    assert LOOK_SLOTS + READ_SLOTS < GRPC_THREADS
    run(scenario())


@pytest.mark.parametrize("wanted", ["b", FLOOD[-1]], ids=["its own", "one that is last in the other's queue"])
@pytest.mark.parametrize("queue", ["reads", "large adapters", "room"])
def test_a_flood_of_cold_adapters_does_not_go_before_another_tenants_one(queue, wanted):
    async def scenario():
        executor = FakeExecutor(large=queue == "large adapters")
        adapters = Adapters(executor, cache_bytes=10 if queue == "room" else 1 << 30)
        go = asyncio.Event()
        if queue == "room":
            requests = [adapters.start("fills the cache", until=go)]
            await settle()
        else:
            requests = []
            executor.read_gates = {"a": go, "b": go}
        requests += [adapters.start(name, "flood") for name in FLOOD]
        await settle()
        requests.append(adapters.start(wanted, "other"))
        await settle()
        go.set()
        await asyncio.gather(*requests)
        assert executor.prepared.index(wanted) <= (2 if queue == "large adapters" else READ_SLOTS // 2 + 1)
        assert executor.prepared.count(wanted) == 1

    run(scenario())


def test_adapters_whose_clients_left_the_queue_are_not_read():
    async def scenario():
        executor = FakeExecutor()
        adapters = Adapters(executor)
        go = executor.read_gates["a"] = asyncio.Event()
        requests = [adapters.start(name) for name in FLOOD]
        await settle()
        await cancel(*requests)
        go.set()
        await settle()
        assert executor.prepared == FLOOD[: READ_SLOTS // 2]
        assert (adapters.cache.cached_bytes, adapters.cache.used_bytes) == (10 * len(executor.files), 0)
        assert await adapters.use(FLOOD[-1]) == FLOOD[-1]

    run(scenario())
