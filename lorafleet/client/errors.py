"""What a call can raise."""

from typing import Any

import grpc


class LorafleetError(Exception):
    """Any failure of a call. `param` is the field at fault and `code` a word for the cause, where the server says."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, request_id: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.request_id = request_id


class InvalidRequestError(LorafleetError):
    """The request is invalid, can never fit, or names an adapter that cannot be served."""


class AuthenticationError(LorafleetError):
    """The key is missing or wrong."""


class NotFoundError(LorafleetError):
    """There is no such adapter or version."""


class OverloadedError(LorafleetError):
    """The server had no room, and still had none after the retries."""


class UnavailableError(LorafleetError):
    """The server cannot be reached, or is starting or shutting down."""


class DeadlineExceededError(LorafleetError):
    """The time ran out. The server has stopped the work."""


KINDS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}


def translate(error: Any) -> LorafleetError:
    """From the error of a blocking or an asynchronous call."""
    trailers = dict(tuple(error.trailing_metadata() or ()))
    kind = KINDS.get(error.code(), LorafleetError)
    if kind is OverloadedError and "larger than max" in error.details():  # gRPC's own refusal has the same status
        kind = InvalidRequestError
    return kind(error.details() or error.code().name, *map(trailers.get, ("error-param", "error-code", "x-request-id")))
