"""What the front ends share: the parts of the running server, and whether it can serve."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from lorafleet_router.adapters.registry import AdapterRegistry
from lorafleet_router.admission.admit import Admission
from lorafleet_router.admission.tenants import Access
from lorafleet_router.config import Settings
from lorafleet_router.errors import RequestError
from lorafleet_router.executor.supervisor import Supervisor
from lorafleet_router.telemetry.logs import Log
from lorafleet_router.telemetry.request_metrics import RequestMetrics

if TYPE_CHECKING:  # OpenTelemetry is optional
    from lorafleet_router.telemetry.traces import Traces


class Parts(NamedTuple):
    supervisor: Supervisor
    catalog: AdapterRegistry
    admission: Admission

    @property
    def running(self) -> int:
        return len(self.supervisor.engine.scheduler.running)

    @property
    def waiting(self) -> int:
        return max(0, self.admission.open_requests - self.running)


@dataclass
class State:
    settings: Settings
    log: Log
    access: Access
    loopback: bool = False  # whether only this machine can connect
    parts: Parts | None = None  # None until warm-up is over
    traces: "Traces | None" = None
    tallies: RequestMetrics = field(init=False)

    def __post_init__(self) -> None:
        self.tallies = RequestMetrics(self.settings.max_adapter_series)

    def ready(self) -> Parts:
        if self.parts is None:
            raise RequestError(503, "the server is starting")
        return self.parts

    @property
    def unhealthy(self) -> str | None:
        """Why it cannot generate now, if it cannot."""
        if self.parts is None:
            return "the server is starting"
        return "the server is shutting down" if self.parts.admission.draining else self.parts.supervisor.trouble

    @property
    def dead(self) -> str | None:
        """Why only a restart of the whole server would help, if that is so."""
        return self.parts.supervisor.dead if self.parts and not self.parts.admission.draining else None
