"""The status page, and the figures that it polls. The page itself holds no data, so it needs no key."""

import base64
import hashlib
import re
import time
from functools import cache
from importlib import resources

from aiohttp import web

from lorafleet_router.api.http.middleware import STATE, bearer_key, json_response
from lorafleet_router.api.state import State
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Json

routes = web.RouteTableDef()
MAX_ROWS = 200


@routes.get("/ui")
async def page(http: web.Request) -> web.Response:
    """The status page."""
    html, policy = _page()
    return web.Response(text=html, content_type="text/html", headers={"Content-Security-Policy": policy})


@routes.get("/ui/state")
async def figures(http: web.Request) -> web.Response:
    """What the status page shows. Private to it."""
    state = http.app[STATE]
    key = bearer_key(http)
    state.access.tenant(key)
    parts = state.ready()
    budget = parts.supervisor.budget
    engine = parts.supervisor.engine
    totals = engine.scheduler.totals
    blocks = engine.scheduler.blocks
    pages = engine.scheduler.pages
    histograms = {"first_token": engine.first_token_seconds, "per_token": state.tallies.token_seconds}
    found = {
        "time": time.monotonic(),
        "base": state.settings.base_name,
        "summary": parts.supervisor.info.summary,
        "chat": bool(parts.admission.base.template),
        "trouble": state.unhealthy,
        "running": parts.running,
        "waiting": parts.waiting,
        "generated_tokens": totals.generated_tokens,
        "prompt_tokens": totals.prompt_tokens,
        "errors": state.tallies.errors,
        "histograms": {name: {"bounds": h.bounds, "counts": h.counts} for name, h in histograms.items()},
        "memory_limit": budget.limit,
        "memory": [
            {"name": "Weights", "bytes": budget.weights, "in_use": None},
            {"name": "Scratch", "bytes": budget.scratch, "in_use": None},
            {"name": "Adapter pool", "bytes": budget.adapters, "in_use": pages.in_use / max(1, pages.count)},
            {"name": "KV cache", "bytes": budget.kv, "in_use": blocks.in_use / blocks.count},
        ],
    }
    return json_response(found | _adapters(state, key, http.query.get("filter", "")))


def _adapters(state: State, key: str, wanted: str) -> Json:
    """These are what GET /v1/adapters has, so they take the same key. No source is listed for them."""
    try:
        state.access.check_admin(key, state.loopback)
    except RequestError:
        return {"adapters": None}
    catalog = state.ready().catalog
    names = [name for name in catalog.recent() if wanted in name]
    return {"adapters": catalog.describe(names[:MAX_ROWS]), "more_adapters": max(0, len(names) - MAX_ROWS)}


@cache
def _page() -> tuple[str, str]:
    """With a policy that lets only its own script and style run, and reach only this server."""
    html = resources.files(__package__).joinpath("ui.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
    for tag, text in re.findall(r"(?s)<(script|style)>(.*?)</\1>", html):
        policy += f"; {tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
    return html, policy
