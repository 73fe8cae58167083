"""The ledger of the disk cache, against a loader that answers when the test says so."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc
import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.adapters.resolver import Adapters
from lorafleet_router.errors import RequestError, ShardError


class FakeSupervisor:
    budget = SimpleNamespace(capacity=pb.Capacity(pages=9))
    engine = SimpleNamespace(scheduler=SimpleNamespace(pinned=set(), pages=SimpleNamespace(loading=set())))

    def __init__(self):
        self.files = set()
        self.prepared = []
        self.releases = asyncio.Event()
        self.releases.set()

    async def call(self, method, request):
        if method == "ReleaseAdapter":
            await self.releases.wait()
            return self.files.discard(request.digest)
        if request.name == "misspelt":
            raise ShardError(grpc.StatusCode.NOT_FOUND, "")
        if request.find_only:
            return pb.PrepareReply()
        self.files.add(request.name)
        self.prepared.append(request.name)
        await asyncio.sleep(0)
        return pb.PrepareReply(digest=request.name, pages=1, file_bytes=10, stamp="1", trust_seconds=60)


async def settle():
    for _ in range(30):
        await asyncio.sleep(0)


def ledger(cache_bytes):
    supervisor = FakeSupervisor()
    return supervisor, Adapters(supervisor, lambda reply: None, cache_bytes, "model")


async def use(adapters, name, until=None):
    async with adapters.use(name, name):
        if until:
            await until.wait()


def test_a_file_that_is_being_removed_is_written_again_before_it_is_used():
    async def scenario():
        supervisor, adapters = ledger(cache_bytes=5)
        supervisor.releases.clear()
        await use(adapters, "a")
        again = asyncio.create_task(use(adapters, "a", asyncio.Event()))
        await settle()
        supervisor.releases.set()
        await settle()
        assert (supervisor.files, adapters.cache.used_bytes) == ({"a"}, 10)
        again.cancel()
        await settle()
        assert (supervisor.files, adapters.cache.used_bytes, adapters.cache.cached_bytes) == (set(), 0, 0)

    asyncio.run(scenario())


def test_with_a_full_cache_a_misspelt_name_or_a_client_that_left_holds_nobody_up():
    async def scenario():
        _, adapters = ledger(cache_bytes=10)
        async with adapters.use("hot", "hot"), asyncio.timeout(10):
            with pytest.raises(RequestError, match="does not exist"):
                await use(adapters, "misspelt")
            cold = asyncio.create_task(use(adapters, "cold"))
            await settle()
            cold.cancel()
            await use(adapters, "hot")

    asyncio.run(scenario())


def test_a_popular_adapter_cannot_keep_a_cold_one_out_of_a_full_cache_and_leavers_cost_nothing():
    async def scenario():
        supervisor, adapters = ledger(cache_bytes=10)
        first_ends = asyncio.Event()
        never = asyncio.Event()
        tasks = []
        for name, until in (("hot", first_ends), ("left", never), ("cold", None), ("hot", never)):
            tasks.append(asyncio.create_task(use(adapters, name, until)))
            await settle()
        tasks[1].cancel()
        assert supervisor.prepared == ["hot"]
        first_ends.set()
        await settle()
        assert tasks[2].done()
        assert "left" not in supervisor.prepared
        with contextlib.suppress(asyncio.CancelledError):
            tasks[3].cancel()
            await tasks[3]
        assert adapters.cache.used_bytes == 0

    asyncio.run(scenario())
