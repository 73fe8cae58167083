"""What became of one request. Its front end and admission fill this in; log, metrics and spans read it at the end."""

import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from lorafleet_router.engine.output_processor import OutputProcessor
from lorafleet_router.errors import INTERNAL_ERROR, RequestError
from lorafleet_router.executor.step_loop import Period
from lorafleet_router.request import Blend, Tenant

BY_CODE = ("invalid_adapter", "adapter_unavailable", "queue_timeout")
BY_STATUS = {
    400: "invalid_request",
    401: "unauthorized",
    404: "not_found",
    408: "client_timeout",
    429: "overloaded",
    500: "generation_failed",
    503: "unavailable",
}
CANCELLED = "cancelled"
CAUSES = (*BY_STATUS.values(), *BY_CODE, "internal", CANCELLED)

Operation = Literal["", "chat", "text_completion"]  # OpenTelemetry's names; empty if it asks for no tokens


@dataclass(slots=True)
class Report:
    """Times are those of the monotonic clock."""

    id: str = ""
    call: str = ""
    trace_headers: dict[str, str] = field(default_factory=dict)
    operation: Operation = ""
    began: float = field(default_factory=time.monotonic)
    ended: float = 0
    outcome: int | str = CANCELLED  # the status that the client got
    cause: str = ""  # of a failure, which a stream can have in spite of its status
    tenant: Tenant | None = None  # None if it ended before admission
    model: str | Blend | None = None  # None is the base
    read: Period = (0, 0)  # when its adapter was read from the source
    generation: OutputProcessor | None = None

    def fail(self, error: RequestError) -> None:
        """Keeps only the cause, since the message may quote a prompt."""
        if error.message == INTERNAL_ERROR:
            self.cause = "internal"
        elif error.code in BY_CODE:
            self.cause = error.code
        else:
            self.cause = BY_STATUS.get(401 if error.status == 403 else error.status, "invalid_request")

    @property
    def failed(self) -> bool:
        """A client that left is no failure of the server's or of an adapter's."""
        return self.cause not in ("", CANCELLED)

    def phases(self) -> dict[str, Period]:
        """Those that it reached. One that was cut short ends with the request."""
        if not self.generation:
            return {}
        times = self.generation.queue
        marks = [*filter(None, (times.submitted, times.started, times.first_token)), self.ended]
        return dict(zip(("queue", "prefill", "decode"), pairwise(marks), strict=False))

    def loads(self) -> dict[str, Period]:
        """By tier, the part of each load of its adapter that it waited for."""
        periods = {"source": self.read, "disk": self.generation.queue.copy if self.generation else (0, 0)}
        return {tier: (max(began, self.began), ended) for tier, (began, ended) in periods.items() if ended > self.began}
