"""OpenTelemetry spans, written from a request's report when it ends, so that nothing is done for each token."""

import logging
import threading
import time

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from lorafleet_router import version
from lorafleet_router.telemetry.report import Report

FLUSH_SECONDS = 2


class Traces:
    """Exports spans over OTLP. The SDK's own variables, such as OTEL_TRACES_SAMPLER, apply."""

    def __init__(self, endpoint: str) -> None:
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it would quote each bad tracestate
        own = Resource.create({"service.name": "lorafleet", "service.version": version()})
        self._provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("lorafleet")
        self._propagator = TraceContextTextMapPropagator()

    def write(self, report: Report, model: str | None) -> str:
        """Returns the trace's id, or nothing if it is not sampled."""
        offset = time.time_ns() - time.monotonic_ns()

        def wall(moment: float) -> int:
            return offset + int(moment * 1e9)

        parent = self._propagator.extract(report.trace_headers)
        span = self._tracer.start_span(report.operation, parent, trace.SpanKind.SERVER, start_time=wall(report.began))
        if not span.is_recording():
            return ""
        span.set_attributes(_attributes(report, model))
        if report.failed:
            span.set_status(trace.StatusCode.ERROR, report.cause)
        inside = trace.set_span_in_context(span)
        children = [("adapter_load", period, {"lorafleet.tier": tier}) for tier, period in report.loads().items()]
        children += [(phase, period, {}) for phase, period in report.phases().items()]
        for name, (began, ended), attributes in children:
            self._tracer.start_span(name, inside, attributes=attributes, start_time=wall(began)).end(wall(ended))
        span.end(wall(report.ended))
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Sends what is left. The SDK would wait 30 s for a collector that is down."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(FLUSH_SECONDS)


def _attributes(report: Report, model: str | None) -> dict[str, str | int]:
    found: dict[str, str | int | None] = {
        "gen_ai.operation.name": report.operation,
        "gen_ai.provider.name": "lorafleet",
        "gen_ai.request.model": model,
        "lorafleet.request_id": report.id,
        "lorafleet.tenant": report.tenant.name if report.tenant else None,
        "error.type": report.cause,
    }
    if generation := report.generation:
        found |= {
            "gen_ai.usage.input_tokens": generation.prompt_tokens,
            "gen_ai.usage.output_tokens": generation.generated_tokens,
            "lorafleet.cached_tokens": generation.cached_tokens,
            "lorafleet.adapter_digest": generation.adapter_digest,
        }
    return {key: value for key, value in found.items() if value is not None and value != ""}
