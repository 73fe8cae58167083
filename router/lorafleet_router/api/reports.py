"""Opens a request's report from its headers, and hands it to the metrics, the traces and the log when it ends."""

import re
import secrets
import time
from collections.abc import Mapping

from lorafleet_router.api.state import State
from lorafleet_router.telemetry import request_log
from lorafleet_router.telemetry.report import CANCELLED, Report

ID_HEADER = "x-request-id"


def begin(call: str, headers: Mapping[str, str]) -> Report:
    """The id is the client's own, unless that could garble a header or the log."""
    given = headers.get(ID_HEADER, "")
    request_id = given if re.fullmatch("[!-~]{1,128}", given) else secrets.token_hex(16)
    return Report(request_id, call, {name: headers[name] for name in ("traceparent", "tracestate") if name in headers})


def finish(state: State, report: Report) -> None:
    report.ended = time.monotonic()
    trace_id = ""
    if report.outcome in (CANCELLED, "CANCELLED"):
        report.cause = report.cause or CANCELLED
    if report.operation:
        name = state.parts.catalog.note(report.model, report.tenant, report.failed) if state.parts else None
        state.tallies.add(report, name)
        trace_id = state.traces.write(report, name) if state.traces else ""
    request_log.write(report, trace_id)
    report.generation = None  # an idle connection may keep its last request
