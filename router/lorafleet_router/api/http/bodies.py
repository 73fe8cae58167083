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

from lorafleet_router.api.http.middleware import ENGINE, REPORT, authenticate
from lorafleet_router.api.http.whole_floats import whole_floats_as_ints
from lorafleet_router.engine import SMALL_BODY_BYTES, Reservation
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Json

MAX_BODY_BYTES = 16 << 20
# While other bodies wait for the budget, one that has its share must bring this many bytes in each such period.
PROGRESS_BYTES = 1 << 20
PROGRESS_SECONDS = 5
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


async def read_body(request: web.Request, kind: type[T], takes_a_place: bool = True) -> T:
    return validate(await read_object(request, takes_a_place), kind)


async def read_object(request: web.Request, takes_a_place: bool = True) -> Json:
    """Reads the body as a JSON object. Fields that are null are dropped, so that they take their defaults.

    With `takes_a_place`, the request counts against its tenant's limits from before its body is read.
    """
    _check_size(request.content_length or 0)
    engine = request.app[ENGINE]
    try:
        if _is_small_and_whole(request):  # as most are; admission then checks the limits soon enough
            body = request.content.read_nowait()
        else:
            with engine.receive(authenticate(request), request[REPORT], takes_a_place) as reservation:
                body = await _read_bytes(request, reservation)
    except TimeoutError:
        seconds = engine.settings.client_timeout
        raise RequestError(408, f"the body did not arrive within {seconds:g} s (--client-timeout)") from None
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise RequestError(400, f"the body is not valid JSON: {error}") from None
    return {name: value for name, value in json_object(body).items() if value is not None}


def _is_small_and_whole(request: web.Request) -> bool:
    """Whether the body came with its headers, and needs no reservation."""
    is_small = 0 < (request.content_length or 0) <= SMALL_BODY_BYTES and "Content-Encoding" not in request.headers
    return is_small and request.content.is_eof()


async def _read_bytes(request: web.Request, reservation: Reservation) -> bytes:
    """Reads a small body at once. The rest of a larger one stays with its client until the budget has room for it."""
    engine = request.app[ENGINE]
    budget = engine.body_budget
    seconds = engine.settings.client_timeout
    body = bytearray()
    async with asyncio.timeout(seconds):
        await _read_beyond(request, body, SMALL_BODY_BYTES)
    if len(body) <= SMALL_BODY_BYTES:
        return bytes(body)

    # The size of a chunked or compressed body is known only at its end.
    size = None if "Content-Encoding" in request.headers else request.content_length
    if request.content.at_eof():
        size = len(body)
    await budget.reserve(reservation, size or MAX_BODY_BYTES, seconds)
    async with asyncio.timeout(seconds):
        while not request.content.at_eof():
            try:
                async with asyncio.timeout(PROGRESS_SECONDS):
                    await _read_beyond(request, body, len(body) + PROGRESS_BYTES)
            except TimeoutError:
                if budget.waiting_bodies:
                    pace = f"{PROGRESS_BYTES:,} bytes in {PROGRESS_SECONDS} s"
                    raise RequestError(408, f"the body came slower than {pace}, while others waited for room") from None
    budget.shrink(reservation, len(body))
    return bytes(body)


async def _read_beyond(request: web.Request, body: bytearray, length: int) -> None:
    """Adds to `body` until that is longer than `length`, or whole."""
    while len(body) <= length and (chunk := await request.content.readany()):
        body += chunk
        _check_size(len(body))


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")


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
