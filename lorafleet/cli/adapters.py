"""`lorafleet adapters`: a running server's admin routes, from the command line."""

import json
import urllib.error
import urllib.request
from typing import Any

from lorafleet.cli.remote import json_headers, server_url
from lorafleet_router.config import format_size
from lorafleet_router.errors import StartError

COLUMNS = ("name", "tier", "digest", "rank", "bytes", "pinned", "requests", "last_error")


def run(url: str, key: str | None, action: str, name: str | None, path: str | None) -> str:
    if action == "list":
        return _table(json.loads(call(url, key, "/v1/adapters"))["data"])
    if path:
        return call(url, key, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": path, "load_inplace": True})
    return _table([json.loads(call(url, key, f"/v1/adapters/{action}", {"name": name}))])


def call(url: str, key: str | None, route: str, body: dict[str, Any] | None = None) -> str:
    address = server_url(url) + route
    headers = json_headers(key)
    try:
        request = urllib.request.Request(address, json.dumps(body).encode() if body else None, headers)
        with urllib.request.urlopen(request, timeout=600) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError as error:
        is_json = error.headers.get_content_type() == "application/json"
        raise StartError(json.load(error)["error"]["message"] if is_json else f"{address}: {error}") from None
    except (OSError, ValueError) as error:
        raise StartError(f"no answer from {address} ({type(error).__name__}); is the server running there?") from None


def _table(states: list[dict[str, Any]]) -> str:
    def cell(state: dict[str, Any], column: str) -> str:
        if (value := state[column]) is None or value is False:
            return "-"
        text = format_size(value) if column == "bytes" else value[:12] if column == "digest" else str(value)
        return "yes" if value is True else text if text.isprintable() else repr(text)

    rows = [[column.upper() for column in COLUMNS], *([cell(state, column) for column in COLUMNS] for state in states)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
