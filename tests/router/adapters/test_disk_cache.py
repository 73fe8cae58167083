"""The disk cache and the resolver, against a loader that answers when the test says so."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc
import pytest

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.adapters.disk_cache import DiskCache
from lorafleet_router.adapters.registry import AdapterRegistry
from lorafleet_router.adapters.resolver import AdapterResolver
from lorafleet_router.errors import RequestError, ShardError
from lorafleet_router.scheduler.core import Scheduler


class FakeExecutor:
    """Packs each adapter into a file of 10 bytes, named as it is. Removals wait while `releases` is cleared."""

    budget = SimpleNamespace(capacity=pb.Capacity(pages=9))

    def __init__(self):
        self.files = set()
        self.prepared = []
        self.releases = asyncio.Event()
        self.releases.set()

    async def release_adapter(self, digest):
        await self.releases.wait()
        self.files.discard(digest)

    async def prepare_adapter(self, request, known_digests=()):
        if request.name == "misspelt":
            raise ShardError(grpc.StatusCode.NOT_FOUND, "")
        if request.find_only:
            return pb.PrepareReply()
        self.files.add(request.name)
        self.prepared.append(request.name)
        await asyncio.sleep(0)
        return pb.PrepareReply(digest=request.name, pages=1, file_bytes=10, stamp="1", trust_seconds=60)


async def settle():
    """Lets every task run until it waits for something that only the test can bring about."""
    for _ in range(30):
        await asyncio.sleep(0)


def make_cache(cache_bytes):
    executor = FakeExecutor()
    registry = AdapterRegistry(Scheduler(executor.budget.capacity))
    cache = DiskCache(registry, executor, cache_bytes)
    resolver = AdapterResolver(
        registry=registry, cache=cache, executor=executor, read_chat_config=lambda reply: None, base_model="model"
    )
    return executor, cache, resolver


async def use(resolver, name, until=None):
    async with resolver.use(name, name):
        if until:
            await until.wait()


def test_a_file_that_is_being_removed_is_written_again_before_it_is_used():
    async def scenario():
        executor, cache, resolver = make_cache(cache_bytes=5)
        executor.releases.clear()
        await use(resolver, "a")
        again = asyncio.create_task(use(resolver, "a", asyncio.Event()))
        await settle()
        executor.releases.set()
        await settle()
        assert (executor.files, cache.used_bytes) == ({"a"}, 10)
        again.cancel()
        await settle()
        assert (executor.files, cache.used_bytes, cache.cached_bytes) == (set(), 0, 0)

    asyncio.run(scenario())


def test_with_a_full_cache_a_misspelt_name_or_a_client_that_left_holds_nobody_up():
    async def scenario():
        _, _, resolver = make_cache(cache_bytes=10)
        async with resolver.use("hot", "hot"), asyncio.timeout(10):
            with pytest.raises(RequestError, match="does not exist"):
                await use(resolver, "misspelt")
            cold = asyncio.create_task(use(resolver, "cold"))
            await settle()
            cold.cancel()
            await use(resolver, "hot")

    asyncio.run(scenario())


def test_a_popular_adapter_cannot_keep_a_cold_one_out_of_a_full_cache_and_leavers_cost_nothing():
    async def scenario():
        executor, cache, resolver = make_cache(cache_bytes=10)
        first_ends = asyncio.Event()
        never = asyncio.Event()
        tasks = []
        for name, until in (("hot", first_ends), ("left", never), ("cold", None), ("hot", never)):
            tasks.append(asyncio.create_task(use(resolver, name, until)))
            await settle()
        tasks[1].cancel()
        assert executor.prepared == ["hot"]
        first_ends.set()
        await settle()
        assert tasks[2].done()
        assert "left" not in executor.prepared
        with contextlib.suppress(asyncio.CancelledError):
            tasks[3].cancel()
            await tasks[3]
        assert cache.used_bytes == 0

    asyncio.run(scenario())
