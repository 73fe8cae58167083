"""What the two clients share: their settings, and when to try again."""

import math
import random
import time
from os import PathLike
from pathlib import Path
from typing import Any

import grpc

from lorafleet.client.errors import OverloadedError, UnavailableError, translate

FIRST_DELAY = 0.25
LONGEST_DELAY = 8
OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Retries have a back-off of their own, and gRPC's would hide a server that is back.
    ("grpc.initial_reconnect_backoff_ms", 250),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class Connection:
    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: bool | str | PathLike[str] = False,
        timeout: float | None = None,
        retries: int = 6,
    ) -> None:
        """`tls` may be the PEM file of the authority to trust. `timeout` is in seconds, for a call and its retries."""
        if address.startswith(("http://", "https://")):
            raise ValueError(f"{address!r} is a URL; give the host and the --grpc-port, such as '127.0.0.1:50051'")
        self._address = address
        self._timeout = timeout
        self._retries = retries
        self._metadata = (("authorization", f"Bearer {api_key.strip()}"),) if api_key else ()
        authority = None if isinstance(tls, bool) else Path(tls).read_bytes()
        self._credentials = grpc.ssl_channel_credentials(authority) if tls else None

    def _open(self, library: Any) -> Any:
        """`library` is grpc or grpc.aio."""
        if self._credentials:
            return library.secure_channel(self._address, self._credentials, OPTIONS)
        return library.insecure_channel(self._address, OPTIONS)

    def _attempts(self) -> "Attempts":
        return Attempts(self._timeout, self._retries, self._metadata)


class Attempts:
    """Those of one call."""

    def __init__(self, timeout: float | None, retries: int, metadata: tuple[tuple[str, str], ...]) -> None:
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._retries = retries
        self._delay = FIRST_DELAY
        self._metadata = metadata

    @property
    def arguments(self) -> dict[str, Any]:
        left = self._deadline - time.monotonic()
        return {"timeout": left if left < math.inf else None, "metadata": self._metadata}

    def commit(self) -> None:
        """Once part of an answer is out, another attempt would repeat it."""
        self._retries = 0

    def delay(self, failure: grpc.RpcError) -> float:
        """How long to wait before the next attempt. Raises the error if there is to be none."""
        error = translate(failure)
        seconds = self._delay * random.uniform(0.5, 1)
        passing = isinstance(error, OverloadedError | UnavailableError)
        if not passing or self._retries <= 0 or time.monotonic() + seconds >= self._deadline:
            raise error from None
        self._retries, self._delay = self._retries - 1, min(LONGEST_DELAY, 2 * self._delay)
        return seconds
