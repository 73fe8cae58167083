"""Reads a request's JSON within limits, and validates it against a type."""

import asyncio
import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from lorafleet_router.api.http.middleware import ENGINE
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Json

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
MAX_NODES = 200_000
MAX_VALUES = 2_000_000
NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
T = TypeVar("T")

BODY_TYPES: dict[object, tuple[type, ...]] = {}  # by handler


def takes(*kinds: type) -> Callable[[T], T]:
    """Tells /openapi.json which types a handler validates its body against."""

    def note(handler: T) -> T:
        BODY_TYPES[handler] = kinds
        return handler

    return note


async def read_body(request: web.Request, kind: type[T]) -> T:
    return validate(await read_object(request), kind)


async def read_object(request: web.Request) -> Json:
    """The body's fields, without those that are null."""
    too_large = f"the body is over the limit of {MAX_BODY_BYTES:,} bytes"
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise RequestError(413, too_large)
    body = bytearray()
    seconds = request.app[ENGINE].settings.client_timeout
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise RequestError(413, too_large)
    except TimeoutError:
        raise RequestError(408, f"the body did not arrive within {seconds:g} s (--client-timeout)") from None
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise RequestError(400, f"the body is not valid JSON: {error}") from None
    return {name: value for name, value in json_object(bytes(body)).items() if value is not None}


def json_object(text: str | bytes, field: str | None = None) -> Json:
    """`field` is the one that holds this text, if it is not the whole body."""
    data = text.encode() if isinstance(text, str) else text
    what = field or "the body"
    if problem := _too_intricate(data):
        raise RequestError(400, f"{what}'s JSON is {problem}", field)
    try:
        fields = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(400, f"{what} is not valid JSON: {error}", field) from None
    if not isinstance(fields, dict):
        raise RequestError(400, f"{what} must be a JSON object", field)
    return fields


def validate(fields: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        # msgspec names the field only in its message.
        field = re.search(r"(?:at `\$\.|in `\$\.|^Object missing required field `(?=\w+`$))(\w+)", str(error))
        raise RequestError(400, str(error)[:1000], field[1] if field else None) from None


def _too_intricate(data: bytes) -> str | None:
    """Counts on the bytes, since decoding millions of small values would stop the event loop for seconds."""
    # Without escapes, every second piece between quotes is a string's inside.
    pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_NODES + 2)
    outside = b"".join(pieces[::2])  # what is not in a string
    brackets = outside.translate(None, NOT_BRACKETS)
    if (len(pieces) + len(brackets)) // 2 > MAX_NODES or outside.count(b",") > MAX_VALUES:
        return f"over the limit of {MAX_NODES:,} strings, arrays and objects, or {MAX_VALUES:,} values in all"
    if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_NESTING:
        return f"nested deeper than the limit of {MAX_NESTING} levels"
    return None
