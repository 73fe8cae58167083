"""Lets pages from the origins in --cors-allow-origin call the HTTP routes."""

import re

from aiohttp import web


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def headers(request: web.Request, allowed: tuple[str, ...]) -> dict[str, str]:
    """The CORS headers for the answer to this request. `allowed` are the origins, in lower case, or "*"."""
    origin = request.headers.get("Origin", "").lower()
    if "*" not in allowed and origin not in allowed:
        return {"Vary": "Origin"} if allowed else {}
    common = {"Vary": "Origin", "Access-Control-Allow-Origin": "*" if "*" in allowed else origin}
    if not is_preflight(request):
        return common | {"Access-Control-Expose-Headers": "*"}
    # The requested headers are allowed by name, because a * would not cover Authorization.
    requested = re.findall(r"[\w-]+", request.headers.get("Access-Control-Request-Headers", ""), re.ASCII)
    return common | {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": ", ".join(requested),
        "Access-Control-Max-Age": "600",
    }
