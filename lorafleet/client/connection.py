"""What the blocking and the asyncio client share: their settings, and the policy for retries."""

import math
import random
import time
from os import PathLike
from pathlib import Path
from typing import Any

import grpc
import tenacity

from lorafleet.client.errors import LorafleetError, OverloadedError, UnavailableError

FIRST_DELAY = 0.25  # seconds
LONGEST_DELAY = 8
LONGEST_RETRY_AFTER = 60  # if the server asks for a longer wait, the caller gets the error at once
# Exponential back-off with "equal jitter": half of each delay is fixed, and the other half is random, so that clients
# that were refused together do not all come back together.
BACKOFF = tenacity.wait_combine(
    tenacity.wait_exponential(multiplier=FIRST_DELAY / 2, max=LONGEST_DELAY / 2),
    tenacity.wait_random_exponential(multiplier=FIRST_DELAY / 2, max=LONGEST_DELAY / 2),
)
CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": -1,  # no limit
    # While gRPC waits to reconnect, every call fails, even if the server is back. Its own waits grow to two minutes.
    "grpc.initial_reconnect_backoff_ms": 250,
    "grpc.max_reconnect_backoff_ms": 1000,
    # A call may wait in the server's queue for an hour. Pings show meanwhile whether the server is still there.
    # By default, gRPC's servers and proxies cut off a silent call whose client pings more often than every 5 minutes.
    "grpc.keepalive_time_ms": 310_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,  # no limit
    # If the host has several addresses, as a headless Service does, calls take turns among them.
    "grpc.lb_policy_name": "round_robin",
    # A connection that ends makes gRPC look the host up again. Its own pause of 30 s would outlast the retries.
    "grpc.dns_min_time_between_resolutions_ms": 5000,
}


class Connection:
    """The base of both clients: where the server is, how to authenticate, and how long to keep trying."""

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
        self._timeout = math.inf if timeout is None else timeout
        self._retries = retries
        self._metadata = (("authorization", f"Bearer {api_key.strip()}"),) if api_key else ()
        authority = None if isinstance(tls, bool) else Path(tls).read_bytes()
        self._credentials = grpc.ssl_channel_credentials(authority) if tls else None

    def _retry_policy(self) -> dict[str, Any]:
        """The arguments for `tenacity.Retrying` or `tenacity.AsyncRetrying`."""
        return {
            "retry": tenacity.retry_if_exception(_is_worth_retrying),
            "wait": _delay,
            "stop": tenacity.stop_after_attempt(1 + self._retries) | tenacity.stop_before_delay(self._timeout),
            "reraise": True,
        }

    def _time_left(self, attempt: tenacity.AttemptManager) -> float | None:
        """An attempt's timeout in seconds: what the earlier attempts and the waits have left of the call's."""
        if self._timeout == math.inf:
            return None
        elapsed = time.monotonic() - attempt.retry_state.start_time
        return self._timeout - elapsed


def _is_worth_retrying(error: BaseException) -> bool:
    return isinstance(error, OverloadedError | UnavailableError) and (error.retry_after or 0) <= LONGEST_RETRY_AFTER


def _delay(state: tenacity.RetryCallState) -> float:
    """The back-off, or the wait that the server has asked for, with some jitter, if that is longer."""
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, LorafleetError) and error.retry_after:
        return max(BACKOFF(state), error.retry_after + random.uniform(0, FIRST_DELAY))
    return BACKOFF(state)
