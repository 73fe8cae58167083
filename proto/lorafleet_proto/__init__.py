"""The public API's messages; and, private, those of router and shard, with the constants that both read into them."""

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
]
