"""The OpenAPI description, written from the routes and the types that validate their bodies.

The first line of a handler's docstring is its route's summary, and the docstring of a body's type is its description.
"""

import inspect
import re
from itertools import chain

import msgspec
from aiohttp import web

from lorafleet_router import version
from lorafleet_router.api.http.bodies import BODY_TYPES
from lorafleet_router.api.http.middleware import json_response
from lorafleet_router.request import Json

routes = web.RouteTableDef()
RESPONSES = {
    "200": {"description": "The answer, or a stream of server-sent events."},
    "default": {
        "description": "An error. It is an object on OpenAI's routes, and a text beside `error_type` on LoRAX's.",
        "content": {"application/json": {"schema": {"type": "object", "required": ["error"]}}},
    },
}


@routes.get("/openapi.json")
async def openapi(http: web.Request) -> web.Response:
    """This description."""
    body_types = list(dict.fromkeys(chain.from_iterable(BODY_TYPES.values())))
    references, components = msgspec.json.schema_components(body_types, ref_template="#/components/schemas/{name}")
    reference_by_type = dict(zip(body_types, references, strict=True))
    paths: dict[str, Json] = {}
    for route in http.app.router.routes():
        if route.method == "HEAD" or not route.resource:
            continue
        path = route.resource.canonical
        summary = (inspect.getdoc(route.handler) or "").partition("\n")[0]
        operation: Json = {"summary": summary, "responses": RESPONSES}
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ]
        schemas = [reference_by_type[kind] for kind in BODY_TYPES.get(route.handler, ())]
        if schemas:
            schema = {"anyOf": schemas} if len(schemas) > 1 else schemas[0]
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths.setdefault(path, {})[route.method.lower()] = operation
    return json_response(
        {
            "openapi": "3.1.0",
            "info": {"title": "lorafleet", "version": version()},
            "paths": paths,
            "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
            "security": [{}, {"key": []}],
        }
    )
