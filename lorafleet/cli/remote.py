"""How the commands address a running server."""


def server_url(typed: str) -> str:
    """The --url as typed, with a scheme and with no slash at its end."""
    url = typed if "://" in typed else f"http://{typed}"
    return url.rstrip("/")


def json_headers(key: str | None) -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key.strip()}"
    return headers
