"""What clients are told when an adapter's files cannot be served."""

import grpc

from lorafleet_router.adapters.names import not_found
from lorafleet_router.adapters.registry import ResolvedAdapter
from lorafleet_router.errors import RequestError, ShardError, quoted
from lorafleet_router.executor import executor


def explain(name: str, error: ShardError) -> RequestError:
    """The loader's error, for the client who asked for `name`."""
    if error.code == grpc.StatusCode.NOT_FOUND:
        return not_found(name)
    if error.code == grpc.StatusCode.INVALID_ARGUMENT:
        return RequestError(400, f"adapter {quoted(name)} cannot be served: {error}", "model", "invalid_adapter")
    timed_out = error.code == grpc.StatusCode.DEADLINE_EXCEEDED
    reason = f"reading it took over {executor.CALL_SECONDS} s" if timed_out else error
    message = f"adapter {quoted(name)} could not be prepared: {reason}"
    return RequestError(503, message, "model", "adapter_unavailable", retry_after=error.retry_after)


def check_is_current(name: str, resolved: ResolvedAdapter, field: str) -> None:
    """Raises if this version only stands in for the source's files. The error is the one a fresh server would give."""
    if resolved.is_being_replaced:
        message = f"the files of adapter {quoted(name)} are still being written; try again when they are complete"
        error = RequestError(503, message, code="adapter_unavailable")
    elif resolved.failure:
        error = explain(name, resolved.failure)
    else:
        return
    message = error.message
    if error.status != 404:
        message = f"{message.removesuffix('.')}. Its last good version, {resolved.version.digest}, goes on serving"
    raise RequestError(error.status, message, field, error.code, retry_after=error.retry_after)
