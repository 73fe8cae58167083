"""Prometheus metrics. They are read from the ledgers at each scrape, so serving pays nothing for them."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorafleet_router.api.http import STATE
from lorafleet_router.state import State

routes = web.RouteTableDef()


@routes.get("/metrics")
async def metrics(http: web.Request) -> web.Response:
    """Prometheus text."""
    registry = CollectorRegistry()
    registry.register(Ledgers(http.app[STATE]))
    ProcessCollector(registry=registry)
    return web.Response(
        body=generate_latest(registry), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    )


class Ledgers(Collector):
    def __init__(self, state: State) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("lorafleet_healthy", "1 if it can generate now.", not self._state.unhealthy)
        yield CounterMetricFamily("lorafleet_log_lines_dropped", "Lines that nobody read.", self._state.log.dropped)
        if self._state.parts is None:
            return
        supervisor, catalog, admission = self._state.parts
        scheduler = supervisor.engine.scheduler
        blocks, pages, totals, running = scheduler.blocks, scheduler.pages, scheduler.totals, len(scheduler.running)
        for name, text, value in (
            ("requests_waiting", "Open requests that hold no row.", max(0, admission.open_requests - running)),
            ("requests_running", "Requests that hold a row.", running),
            ("kv_blocks", "Blocks in the KV cache.", blocks.count),
            ("kv_blocks_in_use", "Blocks held by sequences, not merely cached.", blocks.count - blocks.available),
            ("adapter_pages", "Pages in the adapter pool.", pages.count),
            ("adapter_pages_in_use", "Pages of adapters that are running or loading.", pages.in_use),
            ("adapters_resident", "Adapters in the pool.", len(pages.resident) - 1),
            ("adapter_cache_bytes", "Packed adapters on disk.", catalog.adapters.cache.cached_bytes),
            (
                "adapter_cache_bytes_in_use",
                "Packed adapters that open requests refer to.",
                catalog.adapters.cache.used_bytes,
            ),
        ):
            yield GaugeMetricFamily(f"lorafleet_{name}", text, value)
        for name, text, value in (
            ("steps", "Steps with tokens in them.", totals.steps),
            ("prompt_tokens", "Prompt tokens admitted.", totals.prompt_tokens),
            ("cached_prompt_tokens", "Prompt tokens found in the prefix cache.", totals.cached_tokens),
            ("generated_tokens", "Tokens generated.", totals.generated_tokens),
            ("preemptions", "Sequences put back in their queue.", totals.preemptions),
            ("adapter_loads", "Adapters copied into the pool.", totals.adapter_loads),
            ("adapter_evictions", "Adapters that made way for another.", totals.adapter_evictions),
            ("shard_restarts", "Attempts to start a new shard.", supervisor.restarts),
        ):
            yield CounterMetricFamily(f"lorafleet_{name}", text, value)
        info = GaugeMetricFamily("lorafleet_shard_info", "Each shard's process.", labels=["shard", "pid"])
        for number, pid in enumerate(supervisor.pids):
            info.add_metric([str(number), str(pid)], 1)
        yield info
