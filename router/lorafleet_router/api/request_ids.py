"""Each request has an id, its client's or a new one, which its answer and its line in the log carry."""

import logging
import re
import secrets
import time

log = logging.getLogger(__name__)
HEADER = "x-request-id"


def choose(given: str | bytes | None) -> str:
    """One that could garble a header or the log is replaced."""
    return given if isinstance(given, str) and re.fullmatch("[!-~]{1,128}", given) else secrets.token_hex(16)


def record(request_id: str, call: str, outcome: object, began: float) -> None:
    log.info("Request %s: %s %s in %.0f ms", request_id, call, outcome, 1000 * (time.monotonic() - began))
