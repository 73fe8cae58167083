"""Counts the open requests, in all and by tenant, and refuses those that would be too many."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from lorafleet_router.errors import RequestError
from lorafleet_router.request import Tenant


class ConcurrencyLimiter:
    """Enforces the limits on open requests. One with several choices counts once for each that is unfinished."""

    def __init__(self, max_concurrent_requests: int, max_connections: int) -> None:
        """`max_connections` is how many requests the open-file limit leaves room for."""
        self.open_requests = 0
        self._open_by_tenant = Counter[str]()
        self._max_concurrent_requests = max_concurrent_requests
        self._max_connections = max_connections

    @contextlib.contextmanager
    def count(self, tenant: Tenant, choices: int) -> Iterator[Callable[[], None]]:
        """Counts a request as open during the block, or refuses it.

        The block is given a function to call when a choice ends. The last choice counts until the block is over.
        """
        self._check_room(tenant, choices)
        self._add(tenant, choices)
        remaining = choices

        def choice_ended() -> None:
            nonlocal remaining
            if remaining > 1:
                remaining -= 1
                self._add(tenant, -1)

        try:
            yield choice_ended
        finally:
            self._add(tenant, -remaining)
            remaining = 0

    def _add(self, tenant: Tenant, requests: int) -> None:
        self.open_requests += requests
        self._open_by_tenant[tenant.name] += requests

    def _check_room(self, tenant: Tenant, choices: int) -> None:
        for used, limit, set_by in (
            (self._open_by_tenant[tenant.name], tenant.max_concurrent_requests, "this key"),
            (self.open_requests, self._max_concurrent_requests, "--max-concurrent-requests"),
            (self.open_requests, self._max_connections, "the open-file limit (ulimit -n)"),
        ):
            if not limit:
                continue
            if choices > limit:  # waiting would never help, so this is no 429
                raise RequestError(400, f"the request has {choices:,} choices, and {set_by} allows {limit:,}", "n")
            if used + choices > limit:
                raise RequestError(429, f"{used:,} requests are open, and {set_by} allows {limit:,}")
