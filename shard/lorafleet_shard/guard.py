"""Refuses a call over TCP that lacks the shared secret, before any of its messages is read."""

from typing import Any

import grpc

from lorafleet_proto import knows_secret


class SecretInterceptor(grpc.ServerInterceptor):
    """Guards a shard that listens on TCP. One on a Unix socket needs no secret."""

    def __init__(self, secret: str) -> None:
        self._secret = secret

    def intercept_service(self, continuation: Any, details: grpc.HandlerCallDetails) -> Any:
        if knows_secret(details.invocation_metadata, self._secret):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong --shard-secret")
        )
