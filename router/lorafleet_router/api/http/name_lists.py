"""Answers that list every adapter. Most rows differ only in their name, so the rest of a row is encoded once."""

from collections.abc import Iterable, Mapping
from itertools import groupby

import msgspec
from aiohttp import web

from lorafleet_router.api.http.middleware import encode, json_response
from lorafleet_router.request import Json


def list_response(names: Iterable[str], *, name_field: str, usual: Json, unusual: Mapping[str, Json]) -> web.Response:
    """A row for each name: its own in `unusual`, or else the `usual` one with that name in `name_field`."""
    opening = b"{" + encode(name_field) + b":"
    closing = b"," + encode({field: value for field, value in usual.items() if field != name_field}).removeprefix(b"{")
    rows: list[Json | msgspec.Raw] = []
    for is_unusual, run in groupby(names, key=unusual.__contains__):
        if is_unusual:
            rows += (unusual[name] for name in run)
        else:  # msgspec writes raw bytes as they are, so one item can stand for a run of rows
            between = closing + b"," + opening
            rows.append(msgspec.Raw(b"".join((opening, between.join(map(encode, run)), closing))))
    return json_response({"object": "list", "data": rows})
