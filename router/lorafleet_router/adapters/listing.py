"""The names of the adapters that the sources hold."""

import asyncio
import logging

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import RequestError, ShardError
from lorafleet_router.executor.executor import Executor

log = logging.getLogger(__name__)


class AdapterListing:
    """Asks the loader which adapters there are."""

    def __init__(self, executor: Executor) -> None:
        self.problems: list[str] = []  # of the sources that the latest listing could not read
        self._executor = executor
        self._listings: dict[int, asyncio.Task[pb.ListReply]] = {}  # by limit

    async def list_sources(self, limit: int = 0) -> list[str]:
        """The source names, or up to `limit` of them. Those who ask at the same time share one listing."""
        if limit not in self._listings or self._listings[limit].done():
            self._listings[limit] = asyncio.create_task(self._executor.list_adapters(pb.ListRequest(limit=limit)))
        try:
            reply = await asyncio.shield(self._listings[limit])
        except ShardError as error:
            raise RequestError(503, f"the adapters cannot be listed: {error}") from None
        for problem in reply.problems:
            if problem not in self.problems:  # the status page lists again and again
                log.warning("The adapters of one source cannot be listed: %s", problem)
        self.problems = list(reply.problems)
        return list(reply.names)
