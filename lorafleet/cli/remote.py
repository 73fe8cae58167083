"""How the commands address a running server."""


def server_url(typed: str) -> str:
    return (typed if "://" in typed else f"http://{typed}").rstrip("/")


def json_headers(key: str | None) -> dict[str, str]:
    return {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key.strip()}"} if key else {})
