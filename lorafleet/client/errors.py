"""The errors that a call can raise, and how gRPC's statuses become them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc


class LorafleetError(Exception):
    """Any failure of a call. `param` is the field at fault and `code` a word for the cause, where the server says."""

    retry_after: int | None = None  # the seconds for which the server has asked its client to wait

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


CLOSED_BY_CALLER = "Channel closed!"  # gRPC's details for a blocking call that was open at `close`
ERROR_BY_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raises a `LorafleetError` in place of gRPC's own error."""
    try:
        yield
    except grpc.RpcError as error:
        raise translate(error) from None


def translate(error: Any) -> LorafleetError:
    """`error` comes from a blocking or an asyncio call. The two have the same methods, but no type that says so."""
    trailers = dict(tuple(error.trailing_metadata() or ()))
    error_type = ERROR_BY_STATUS.get(error.code(), LorafleetError)
    # gRPC refuses a message that is too large with the status of an overload, but no retry would help.
    if error_type is OverloadedError and "larger than max" in error.details():
        error_type = InvalidRequestError
    # A server that begins to drain cancels the calls that cross with its GOAWAY. Another replica can take them.
    if error.code() == grpc.StatusCode.CANCELLED and error.details() != CLOSED_BY_CALLER:
        error_type = UnavailableError
    translated = error_type(
        error.details() or error.code().name,
        param=trailers.get("error-param"),
        code=trailers.get("error-code"),
        request_id=trailers.get("x-request-id"),
    )
    if trailers.get("retry-after", "").isdecimal():
        translated.retry_after = int(trailers["retry-after"])
    return translated
