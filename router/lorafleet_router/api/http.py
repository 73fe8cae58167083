"""What the HTTP routes have in common: reading a body, turning failures into answers, and server-sent events."""

import asyncio
import logging
from itertools import accumulate
from typing import Any, cast

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError, StreamWriter
from aiohttp.typedefs import Handler

from lorafleet_router.errors import RequestError, quoted
from lorafleet_router.listener import Connection
from lorafleet_router.state import State

log = logging.getLogger(__name__)
STATE = web.AppKey("state", State)

MAX_BODY_BYTES = 16 << 20
MAX_NESTING, MAX_NODES, MAX_VALUES = 64, 200_000, 2_000_000
NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
encode = msgspec.json.Encoder().encode


def json_response(value: Any, status: int = 200) -> web.Response:
    response = web.Response(body=encode(value), status=status, content_type="application/json")
    if status in (429, 503):
        response.headers["Retry-After"] = "1"
    elif status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Gives every failure one shape, and tells the listener when the connection has a request in hand."""
    connection = _connection(request)
    connection.set_busy(True)
    try:
        response = await handler(request)
    except RequestError as error:
        response = json_response(error.body(), error.status)
    except web.HTTPException as error:
        refusal = RequestError(error.status, f"{error.reason}: {request.method} {quoted(request.path)}")
        response = json_response(refusal.body(), error.status)
        response.headers.extend((name, value) for name, value in error.headers.items() if name == "Allow")
    except ConnectionError:  # the client left during a write
        raise asyncio.CancelledError from None
    except Exception:
        log.exception("%s %s failed", request.method, quoted(request.path))
        response = json_response(RequestError(500, "internal error; the server's log has the cause").body(), 500)
    finally:
        connection.set_busy(False)
    if connection.listener.crowded and not response.prepared:
        response.force_close()
    return response


def is_not_about_a_bad_request(record: logging.LogRecord) -> bool:
    """aiohttp answers malformed HTTP with a 400 by itself, and would log a traceback too."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def bearer_key(request: web.Request) -> str:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else ""


async def read_object(request: web.Request) -> dict[str, Any]:
    """The body's fields, without those that are null."""
    too_large = f"the body is over the limit of {MAX_BODY_BYTES:,} bytes"
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise RequestError(413, too_large)
    body, seconds = bytearray(), _connection(request).listener.client_timeout
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise RequestError(413, too_large)
        _check_structure(body)
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except TimeoutError:
        raise RequestError(408, f"the body did not arrive within {seconds:g} s (--client-timeout)") from None
    except (msgspec.DecodeError, UnicodeError, web.RequestPayloadError, HttpProcessingError) as error:
        raise RequestError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError(400, "the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}


class EventStream:
    def __init__(self, request: web.Request) -> None:
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        self.response = web.StreamResponse(headers=headers)
        self._request, self._connection = request, _connection(request)
        self._writer = cast(StreamWriter, request.writer)
        if self._connection.listener.crowded:
            self.response.force_close()

    async def open(self) -> None:
        await self.response.prepare(self._request)

    async def send(self, *events: Any, done: bool = False) -> None:
        """Waits while the transport's buffer is full, for as long as the client keeps reading."""
        data = b"".join([b"data: %s\n\n" % encode(event) for event in events])
        await self._writer.write(data + b"data: [DONE]\n\n" if done else data, drain=False)
        connection = self._connection
        while not connection.writable.is_set():
            unsent, seconds = connection.unsent, connection.listener.client_timeout
            try:
                await asyncio.wait_for(connection.writable.wait(), seconds)
            except TimeoutError:
                if connection.unsent >= unsent:
                    log.warning("A stream made no progress for %g s (--client-timeout), and was cut off", seconds)
                    connection.abort()
                    raise ConnectionAbortedError from None


def _connection(request: web.Request) -> Connection:
    if request.transport is None or (connection := request.transport.get_protocol()) is None:
        raise asyncio.CancelledError
    return cast(Connection, connection)


def _check_structure(body: bytearray) -> None:
    """Counts on the bytes, since decoding millions of small values would stop the event loop for seconds."""
    pieces = bytes(body).replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_NODES + 2)
    outside = b"".join(pieces[::2])  # what is not in a string
    brackets = outside.translate(None, NOT_BRACKETS)
    if (len(pieces) + len(brackets)) // 2 > MAX_NODES or outside.count(b",") > MAX_VALUES:
        limits = f"{MAX_NODES:,} strings, arrays and objects, or {MAX_VALUES:,} values in all"
        raise RequestError(400, f"the body's JSON is over the limit of {limits}")
    if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_NESTING:
        raise RequestError(400, f"the body's JSON is nested deeper than the limit of {MAX_NESTING} levels")
