"""What admission and the adapters' code know of the shards: their memory budget, and calls that outlast a restart."""

from collections.abc import Container

import grpc
from tenacity import retry, retry_if_exception, wait_fixed

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import ShardError
from lorafleet_router.executor.budget import MemoryBudget
from lorafleet_router.executor.supervisor import Supervisor
from lorafleet_router.executor.warmup import Warmup
from lorafleet_router.scheduler.core import Scheduler
from lorafleet_router.scheduler.sequence import Grammar

CALL_SECONDS = 120  # the timeout of each call, which may have to download an adapter
PING_SECONDS = 120  # a loader that has started, and is then silent for this long, is replaced
RETRY_SECONDS = 0.25  # a call may meet a shard's death first, and this gives the supervisor time to notice it too


def _shard_is_gone(error: BaseException) -> bool:
    return isinstance(error, ShardError) and error.code == grpc.StatusCode.UNAVAILABLE


_retry_after_restart = retry(retry=retry_if_exception(_shard_is_gone), wait=wait_fixed(RETRY_SECONDS))


class Executor:
    """Typed calls to whichever group of shards is running. Steps do not come this way, but through the `StepLoop`.

    A call that a shard's death cuts off is made again to the next group. It raises `ShardError` with a shard's own
    refusal, or a `RequestError` of 503 once the supervisor has given up.
    """

    def __init__(self, supervisor: Supervisor, warmup: Warmup, scheduler: Scheduler) -> None:
        self._supervisor = supervisor
        self._warmup = warmup
        self._scheduler = scheduler

    @property
    def budget(self) -> MemoryBudget:
        """The latest memory budget. It shrinks if the shards restart because their memory ran out."""
        return self._warmup.budget

    @property
    def capacity(self) -> pb.Capacity:
        """What a sequence must fit into now. During a restart, `budget` may have the next group's capacity already."""
        return self._scheduler.capacity

    @property
    def dead_reason(self) -> str | None:
        return self._supervisor.dead_reason

    @_retry_after_restart
    async def prepare_adapter(self, request: pb.PrepareRequest, known_digests: Container[str] = ()) -> pb.PrepareReply:
        """Has every node validate an adapter and pack it into its disk cache.

        If only some succeed, their files are removed again, unless they are among the `known_digests`.
        """
        group = await self._supervisor.running_group()
        return await group.prepare_adapter(request, known_digests, CALL_SECONDS)

    @_retry_after_restart
    async def ping_loaders(self) -> None:
        """Returns once every node's loader has answered. One that stays silent until the timeout is replaced."""
        group = await self._supervisor.running_group()
        await group.ping_loaders(PING_SECONDS)

    @_retry_after_restart
    async def release_adapter(self, digest: str) -> None:
        """Removes a packed adapter from every node's disk cache."""
        group = await self._supervisor.running_group()
        await group.release_adapter(digest, CALL_SECONDS)

    @_retry_after_restart
    async def list_adapters(self, request: pb.ListRequest) -> pb.ListReply:
        """The names in the adapter sources."""
        group = await self._supervisor.running_group()
        return await group.list_adapters(request, CALL_SECONDS)

    @_retry_after_restart
    async def load_vocabulary(self, vocabulary: pb.Vocabulary) -> str:
        """Prepares this group and each later one for grammars. Returns why that is impossible, if it is."""
        group = await self._supervisor.running_group()
        self._warmup.vocabulary = vocabulary
        return (await group.load_vocabulary(vocabulary, CALL_SECONDS)).error

    def has_grammar(self, grammar: Grammar) -> bool:
        return self._scheduler.grammars.use(grammar)

    @_retry_after_restart
    async def prepare_grammar(self, grammar: Grammar) -> str:
        """Has the shard compile a grammar, and tells the scheduler. Returns what is wrong with it, if anything."""
        group = await self._supervisor.running_group()
        cache = self._scheduler.grammars
        grammar_id = cache.begin_compile()
        succeeded = False
        try:
            reply = await group.prepare_grammar(pb.Grammar(id=grammar_id, lark=grammar.lark), CALL_SECONDS)
            succeeded = not reply.error
            return reply.error
        finally:
            cache.finish_compile(grammar, grammar_id, succeeded)
