"""The router's side of adapters, in this process, over a real loader or one that the test scripts."""

import asyncio
import contextlib
from collections import Counter
from types import SimpleNamespace

import grpc

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.adapters.disk_cache import DiskCache
from lorafleet_router.adapters.reader import AdapterReader
from lorafleet_router.adapters.registry import AdapterRegistry
from lorafleet_router.adapters.resolver import AdapterResolver
from lorafleet_router.errors import ShardError
from lorafleet_router.executor.loaders import Loaders
from lorafleet_router.scheduler.core import Scheduler
from lorafleet_shard.loader.service import Loader


class FakeExecutor:
    """Packs each adapter into a file of 10 bytes. Its digest is its name, unless `contents` has a digest or an error.

    Removals wait while `releases` is cleared. A look or a read waits for the event that has its name's first letter.
    """

    budget = SimpleNamespace(capacity=pb.Capacity(pages=9))

    def __init__(self, trust_seconds=60, slow_source=False, large=False):
        self.reply = {"trust_seconds": trust_seconds, "slow_source": slow_source, "large": large}
        self.contents = {"misspelt": ShardError(grpc.StatusCode.NOT_FOUND, "no such adapter")}
        self.unsettled = set()
        self.files = set()
        self.looks = Counter()
        self.prepared = []
        self.look_gates = {}
        self.read_gates = {}
        self.releases = asyncio.Event()
        self.releases.set()

    async def release_adapter(self, digest):
        await self.releases.wait()
        self.files.discard(digest)

    async def prepare_adapter(self, request, known_digests=()):
        name = request.name
        digest = self.contents.get(name, name)
        if request.find_only:
            self.looks[name] += 1
        if gate := (self.look_gates if request.find_only else self.read_gates).get(name[0]):
            await gate.wait()
        if isinstance(digest, ShardError):
            raise digest
        unchanged = bool(request.digest) and (request.stamp == digest or name in self.unsettled)
        if unchanged or request.find_only:
            return pb.PrepareReply(unchanged=unchanged, stamp=digest, **self.reply)
        self.files.add(digest)
        self.prepared.append(name)
        await asyncio.sleep(0)
        return pb.PrepareReply(digest=digest, pages=1, file_bytes=10, stamp=digest, **self.reply)


class LoaderOnThreads:
    """An executor whose one node is a real loader in this process."""

    budget = SimpleNamespace(capacity=pb.Capacity(pages=100_000))

    def __init__(self, tiny, adapter_dir, cache_dir):
        launch = pb.Launch(model_dir=str(tiny.folder), dtype="float32", shards=1, neighbours=[0])
        launch.MergeFrom(pb.Launch(adapter_dirs=[str(adapter_dir)], cache_dir=str(cache_dir)))
        self.loader = Loader(launch)
        self.reads = 0
        self._loaders = Loaders({"": SimpleNamespace(prepare_adapter=self._prepare)})

    async def _prepare(self, request, timeout):
        self.reads += not request.find_only
        return await asyncio.to_thread(self.loader.PrepareAdapter, request, None)

    async def prepare_adapter(self, request, known_digests=()):
        return await self._loaders.prepare(request, known_digests, timeout=60)

    async def release_adapter(self, digest):
        await asyncio.to_thread(self.loader.ReleaseAdapter, pb.ReleaseRequest(digest=digest), None)


class Adapters:
    """A registry, a disk cache and a resolver, wired as the engine wires them."""

    def __init__(self, executor, cache_bytes=1 << 30, recheck_seconds=None):
        self.executor = executor
        self.scheduler = Scheduler(executor.budget.capacity)
        self.registry = AdapterRegistry(self.scheduler)
        self.cache = DiskCache(self.registry, executor, cache_bytes)
        reader = AdapterReader(
            registry=self.registry,
            cache=self.cache,
            executor=executor,
            read_chat_config=lambda reply: None,
            base_model="model",
            recheck_seconds=recheck_seconds,
        )
        self.resolver = AdapterResolver(registry=self.registry, cache=self.cache, reader=reader)

    def hold(self, name, tenant="", **options):
        return self.resolver.use(name, shown_as=name, tenant=tenant, **options)

    async def use(self, name, tenant="", until=None, **options):
        """Holds the adapter until that event, and returns its digest."""
        async with self.hold(name, tenant, **options) as resolved:
            if until:
                await until.wait()
            return resolved.version.digest

    def start(self, name, tenant="", until=None, **options):
        return asyncio.create_task(self.use(name, tenant, until, **options))


async def settle():
    """Lets every task run until it waits for something that only the test can bring about."""
    for _ in range(1000):
        await asyncio.sleep(0)


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


def run(scenario):
    """Runs a coroutine, which fails if it waits for something that never comes."""
    return asyncio.run(asyncio.wait_for(scenario, 60))
