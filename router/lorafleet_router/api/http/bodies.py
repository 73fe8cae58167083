"""Reads a request's JSON within limits, and validates it against a type."""

import asyncio
import codecs
import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from lorafleet_router.api.http.middleware import ENGINE
from lorafleet_router.api.http.whole_floats import whole_floats_as_ints
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Json

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64  # levels of arrays and objects
MAX_NODES = 200_000  # strings, arrays and objects, which are slow to decode
MAX_VALUES = 2_000_000  # with numbers, of which a prompt of token ids has many
NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
T = TypeVar("T")

BODY_TYPES: dict[object, tuple[type, ...]] = {}  # by handler


def takes(*kinds: type) -> Callable[[T], T]:
    """A decorator that tells /openapi.json which types a handler's body may have. It validates nothing by itself."""

    def register(handler: T) -> T:
        BODY_TYPES[handler] = kinds
        return handler

    return register


async def read_body(request: web.Request, kind: type[T]) -> T:
    return validate(await read_object(request), kind)


async def read_object(request: web.Request) -> Json:
    """Reads the body as a JSON object. Fields that are null are dropped, so that they take their defaults."""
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
    """Decodes a JSON object from a client, or raises a 400. `field` is what holds the text, unless the body does."""
    data = text.encode() if isinstance(text, str) else text
    what = field or "the body"
    if problem := _complexity_problem(data):
        raise RequestError(400, f"{what}'s JSON is {problem}", field)
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(400, f"{what} is not valid JSON: {error}", field) from None
    if not isinstance(fields, dict):
        raise RequestError(400, f"{what} must be a JSON object", field)
    return fields


def validate(fields: Any, kind: type[T]) -> T:
    """Converts decoded JSON to a request body's type, or raises a 400 that names the field at fault."""
    try:
        return _convert(fields, kind)
    except msgspec.ValidationError as error:
        # msgspec names the field only in its message.
        field = re.search(r"(?:at `\$\.|in `\$\.|^Object missing required field `(?=\w+`$))(\w+)", str(error))
        raise RequestError(400, str(error)[:1000], field[1] if field else None) from None


def _convert(fields: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        if "got `float`" not in str(error):
            raise
    return msgspec.convert(whole_floats_as_ints(fields, kind), kind)


def _complexity_problem(data: bytes) -> str | None:
    """Says how the JSON is too large or too deep to decode, if it is.

    This counts bytes and parses nothing, since decoding millions of small values would stop the event loop for seconds.
    """
    # Once escaped quotes are gone, the pieces between quotes are outside and inside a string in turn.
    without_escapes = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = without_escapes.split(b'"', maxsplit=2 * MAX_NODES + 2)
    outside_strings = b"".join(pieces[::2])
    brackets = outside_strings.translate(None, delete=NOT_BRACKETS)
    nodes = (len(pieces) + len(brackets)) // 2  # each has two quotes or two brackets
    if nodes > MAX_NODES or outside_strings.count(b",") > MAX_VALUES:
        return f"over the limit of {MAX_NODES:,} strings, arrays and objects, or {MAX_VALUES:,} values in all"
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if max(depths, default=0) > MAX_NESTING:
        return f"nested deeper than the limit of {MAX_NESTING} levels"
    return None
