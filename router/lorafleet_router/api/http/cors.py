"""Lets pages from the origins in --cors-allow-origin call the HTTP routes."""

import re

from aiohttp import web


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def headers(request: web.Request, allowed: tuple[str, ...]) -> dict[str, str]:
    origin = request.headers.get("Origin", "").lower()
    if "*" not in allowed and origin not in allowed:
        return {"Vary": "Origin"} if allowed else {}
    found = {"Vary": "Origin", "Access-Control-Allow-Origin": "*" if "*" in allowed else origin}
    if not is_preflight(request):
        return found | {"Access-Control-Expose-Headers": "*"}
    # They are listed, because a * would leave out Authorization.
    asked = re.findall(r"[\w-]+", request.headers.get("Access-Control-Request-Headers", ""), re.ASCII)
    return found | {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": ", ".join(asked),
        "Access-Control-Max-Age": "600",
    }
