"""What the HTTP routes have in common: reading a body, turning failures into answers, and server-sent events."""

import asyncio
import logging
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
MAX_NESTING = 64
encode = msgspec.json.Encoder().encode


def json_response(value: Any, status: int = 200) -> web.Response:
    response = web.Response(body=encode(value), status=status, content_type="application/json")
    if status in (429, 503):
        response.headers["Retry-After"] = "1"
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
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
        too_deep = body.count(b"[") + body.count(b"{") > MAX_NESTING and _is_too_deep(fields)
    except TimeoutError:
        raise RequestError(408, f"the body did not arrive within {seconds:g} s (--client-timeout)") from None
    except (msgspec.DecodeError, UnicodeError, web.RequestPayloadError, HttpProcessingError) as error:
        raise RequestError(400, f"the body is not valid JSON: {error}") from None
    except RecursionError:
        too_deep = True
    if too_deep:
        raise RequestError(400, f"the body's JSON is nested deeper than the limit of {MAX_NESTING} levels")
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
        """Waits while the transport's buffer is full, but not for ever."""
        data = b"".join([b"data: %s\n\n" % encode(event) for event in events])
        await self._writer.write(data + b"data: [DONE]\n\n" if done else data, drain=False)
        if not self._connection.writable.is_set():
            seconds = self._connection.listener.client_timeout
            try:
                await asyncio.wait_for(self._connection.writable.wait(), seconds)
            except TimeoutError:
                log.warning("A client read nothing of its stream for %g s (--client-timeout), and was cut off", seconds)
                self._connection.abort()
                raise ConnectionAbortedError from None


def _connection(request: web.Request) -> Connection:
    if request.transport is None or (connection := request.transport.get_protocol()) is None:
        raise asyncio.CancelledError
    return cast(Connection, connection)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (node.values() if type(node) is dict else node for node in level if type(node) in (dict, list))
        if not (level := [child for group in children for child in group if type(child) in (dict, list)]):
            return False
    return True
