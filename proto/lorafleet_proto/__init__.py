"""The public API's messages; and, private, those of router and shard, with the constants that both read into them."""

import hashlib
import hmac
from collections.abc import Iterable
from typing import Any

LAST_SAMPLED = -1
"""In a step's tokens: the token that this row sampled last, which the router may not have seen yet."""

BLEND_PREFIX = "\0"
"""A name that starts so goes on with a Blend as JSON. No adapter's own name can."""

BASE_SLOT = 0
MAX_TOP_LOGPROBS = 20
MAX_RANK = 512
MAX_ADDED_TOKENS = 8192

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # A process that is starting has no socket yet; gRPC's own back-off would add seconds to each start.
    ("grpc.initial_reconnect_backoff_ms", 50),
    ("grpc.min_reconnect_backoff_ms", 20_000),  # despite its name, the time allowed for one attempt
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.enable_http_proxy", 0),  # one that is set for downloads is not the way to a shard
]
# Between a router and `lorafleet shard`. Each finds out within 30 s that the other's machine is gone.
MACHINE_OPTIONS = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]
SECRET_VARIABLE = "LORAFLEET_SHARD_SECRET"
SECRET_KEY = "lorafleet-secret"


def protocol() -> str:
    """Changes with any message of shard.proto, and with each release."""
    from importlib import metadata

    from lorafleet_proto.shard_pb2 import DESCRIPTOR

    release = next((found.version for found in metadata.distributions(name="lorafleet")), "unknown")
    return f"{release}-{hashlib.sha256(DESCRIPTOR.serialized_pb).hexdigest()[:12]}"


def credentials(secret: str) -> tuple[tuple[str, str], ...]:
    """A call's metadata. The hash makes any secret fit into a header."""
    return ((SECRET_KEY, hashlib.sha256(secret.strip().encode(errors="replace")).hexdigest()),) if secret else ()


def knows_secret(metadata: Iterable[Any], secret: str) -> bool:
    [(_, expected)] = credentials(secret)
    return any(key == SECRET_KEY and hmac.compare_digest(value.encode(), expected.encode()) for key, value in metadata)
