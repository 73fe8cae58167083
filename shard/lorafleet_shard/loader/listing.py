"""One listing of all sources. It has a version, so that the router is sent the names only when they have changed."""

import threading
import uuid
from collections.abc import Sequence
from itertools import chain

from lorafleet_proto import shard_pb2 as pb
from lorafleet_shard.errors import SourceError
from lorafleet_shard.loader.sources import Source


class Listing:
    """Answers the router's calls for the adapters' names."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._lock = threading.Lock()
        self._by_source: list[Sequence[str]] | None = None
        self._version = ""

    def list_adapters(self, request: pb.ListRequest) -> pb.ListReply:
        """A source that fails is left out, and named among the problems."""
        reply = pb.ListReply()
        by_source: list[Sequence[str]] = []
        for source in self._sources:
            remaining = request.limit - sum(map(len, by_source)) if request.limit else 0
            if request.limit and not remaining:
                break
            try:
                by_source.append(source.names(remaining))
            except SourceError as error:
                reply.problems.append(str(error))
        if not request.limit:
            reply.version = self._version_of(by_source)
        if request.limit or reply.version != request.version:
            # Each source's names are sorted already, which makes this sort a quick merge.
            reply.names.extend(dict.fromkeys(sorted(chain.from_iterable(by_source))))
        return reply

    def _version_of(self, by_source: list[Sequence[str]]) -> str:
        with self._lock:
            if by_source != self._by_source:
                self._by_source = by_source
                self._version = uuid.uuid4().hex  # not a count, which a new loader would repeat
            return self._version
