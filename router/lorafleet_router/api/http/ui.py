"""The status page, and the figures that it polls. The page itself holds no data, so it needs no key."""

import base64
import hashlib
import re
import time
from functools import cache
from importlib import resources

from aiohttp import web

from lorafleet_router.api.http.middleware import ENGINE, bearer_key, json_response
from lorafleet_router.engine import Engine
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Json

routes = web.RouteTableDef()
MAX_ROWS = 200  # in the page's table of adapters


@routes.get("/ui")
async def page(http: web.Request) -> web.Response:
    """The status page."""
    html, policy = _page()
    return web.Response(text=html, content_type="text/html", headers={"Content-Security-Policy": policy})


@routes.get("/ui/state")
async def figures(http: web.Request) -> web.Response:
    """What the status page shows. Private to it."""
    engine = http.app[ENGINE]
    key = bearer_key(http)
    engine.authenticate(key)
    info = engine.info()
    stats = engine.stats()
    histograms = {"first_token": stats.first_token_seconds, "per_token": engine.request_metrics.token_seconds}
    pool_in_use = stats.adapter_pages_in_use / max(1, stats.adapter_pages)
    state = {
        "time": time.monotonic(),
        "base": engine.settings.base_name,
        "summary": info.summary,
        "chat": info.has_chat_template,
        "trouble": engine.unhealthy_reason,
        "running": stats.requests_running,
        "waiting": stats.requests_waiting,
        "generated_tokens": stats.totals.generated_tokens,
        "prompt_tokens": stats.totals.prompt_tokens,
        "errors": engine.request_metrics.errors,
        "histograms": {name: {"bounds": one.bounds, "counts": one.counts} for name, one in histograms.items()},
        "memory_limit": info.memory_limit,
        "memory_withheld": stats.memory_withheld_bytes,
        "memory": [
            {"name": "Weights", "bytes": info.weights_bytes, "in_use": None},
            {"name": "Scratch", "bytes": info.scratch_bytes, "in_use": None},
            {"name": "Adapter pool", "bytes": info.adapter_pool_bytes, "in_use": pool_in_use},
            {"name": "KV cache", "bytes": info.kv_cache_bytes, "in_use": stats.kv_blocks_in_use / stats.kv_blocks},
        ],
    }
    return json_response(state | _adapters(engine, key, http.query.get("filter", "")))


def _adapters(engine: Engine, key: str, name_filter: str) -> Json:
    """The table of the adapters that requests have used. Its rows are those of GET /v1/adapters, and need that key."""
    try:
        engine.check_admin(key)
    except RequestError:
        return {"adapters": None}
    names = [name for name in engine.recent_adapters() if name_filter in name]
    return {"adapters": engine.describe_adapters(names[:MAX_ROWS]), "more_adapters": max(0, len(names) - MAX_ROWS)}


@cache
def _page() -> tuple[str, str]:
    """The page, and a Content-Security-Policy under which only its own script runs, and reaches only this server."""
    html = resources.files(__package__).joinpath("ui.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
    for tag, text in re.findall(r"(?s)<(script|style)>(.*?)</\1>", html):
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return html, policy
