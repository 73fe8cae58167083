"""Prometheus metrics, read from the ledgers at each scrape.

An endpoint picker scrapes every 50 ms, on the event loop. prometheus_client's objects would take several
milliseconds for these series, so the text is written here.
"""

import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from lorafleet_router.api.http.middleware import STATE, bearer_key
from lorafleet_router.api.state import Parts, State
from lorafleet_router.telemetry.histogram import Histogram

routes = web.RouteTableDef()
PROCESS_SECONDS = 5  # between looks at /proc, where counting thousands of descriptors takes milliseconds
Samples = Iterable[tuple[str, float]]  # each with its labels, as text


@routes.get("/metrics")
async def metrics(http: web.Request) -> web.Response:
    """Prometheus text."""
    state = http.app[STATE]
    names = state.settings.metrics_names == "public" or state.access.is_operator(bearer_key(http))
    return web.Response(body=scrape(state, names), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


def scrape(state: State, names: bool) -> bytes:
    """Without `names`, the series that name an adapter are left out."""
    families = list(_requests(state))
    if parts := state.parts:
        families += [*_ledgers(parts), *_times(parts)]
        families += _adapters(state, parts) if names else ()
    return "".join(families).encode(errors="replace") + _process(time.monotonic() // PROCESS_SECONDS)


def _requests(state: State) -> Iterator[str]:
    tallies = state.tallies
    yield _single("lorafleet_healthy", "1 if it can generate now.", int(not state.unhealthy))
    yield _single("lorafleet_log_lines_dropped_total", "Lines that nobody read.", state.log.dropped)
    yield _single("lorafleet_requests_total", "Requests for tokens that have ended.", tallies.requests)
    errors = ((f'cause="{cause}"', count) for cause, count in tallies.errors.items())
    yield _family("lorafleet_request_errors_total", "Those that failed or were cancelled.", errors)
    yield _histogram("request_duration_seconds", "Of the requests that succeeded.", {"": tallies.request_seconds})
    yield _histogram("time_per_output_token_seconds", "A request's mean after its first.", {"": tallies.token_seconds})


def _ledgers(parts: Parts) -> Iterator[str]:
    supervisor = parts.supervisor
    cache = parts.catalog.adapters.cache
    scheduler = parts.supervisor.engine.scheduler
    blocks = scheduler.blocks
    pages = scheduler.pages
    totals = scheduler.totals
    for name, text, value in (
        ("requests_waiting", "Open requests that hold no row.", parts.waiting),
        ("requests_running", "Requests that hold a row.", parts.running),
        ("kv_blocks", "Blocks in the KV cache.", blocks.count),
        ("kv_blocks_in_use", "Blocks held by sequences, not merely cached.", blocks.in_use),
        ("adapter_pages", "Pages in the adapter pool.", pages.count),
        ("adapter_pages_in_use", "Pages of adapters that are running or loading.", pages.in_use),
        ("adapters_resident", "Adapters in the pool.", len(pages.resident) - 1),
        ("adapter_cache_bytes", "Packed adapters on disk.", cache.cached_bytes),
        ("adapter_cache_bytes_in_use", "Packed adapters that open requests refer to.", cache.used_bytes),
        ("steps_total", "Steps with tokens in them.", totals.steps),
        ("prompt_tokens_total", "Prompt tokens admitted.", totals.prompt_tokens),
        ("cached_prompt_tokens_total", "Prompt tokens found in the prefix cache.", totals.cached_tokens),
        ("generated_tokens_total", "Tokens generated.", totals.generated_tokens),
        ("preemptions_total", "Sequences put back in their queue.", totals.preemptions),
        ("adapter_loads_total", "Adapters copied into the pool.", totals.adapter_loads),
        ("adapter_evictions_total", "Adapters that made way for another.", totals.adapter_evictions),
        ("shard_restarts_total", "Attempts to start new shards.", supervisor.restarts),
    ):
        yield _single(f"lorafleet_{name}", text, value)
    pids = ((f'pid="{pid}",shard="{number}"', 1) for number, pid in enumerate(supervisor.pids))
    yield _family("lorafleet_shard_info", "Each shard's process.", pids)

    # What the Gateway API Inference Extension reads, under the names that it has from vLLM.
    yield _single("vllm:num_requests_waiting", "As lorafleet_requests_waiting.", parts.waiting)
    yield _single("vllm:num_requests_running", "As lorafleet_requests_running.", parts.running)
    yield _single("vllm:kv_cache_usage_perc", "The share of blocks in use, from 0 to 1.", blocks.in_use / blocks.count)
    shape = f'block_size="{blocks.tokens}",num_gpu_blocks="{blocks.count}"'
    yield _family("vllm:cache_config_info", "The KV cache's shape.", [(shape, 1)])


def _times(parts: Parts) -> Iterator[str]:
    engine = parts.supervisor.engine
    yield _histogram("queue_seconds", "From admission to the first step.", {"": engine.queue_seconds})
    yield _histogram("time_to_first_token_seconds", "From a request's arrival.", {"": engine.first_token_seconds})
    yield _histogram("batch_size", "Rows in a step.", {"": engine.batch_size})
    tiers = {'tier="source"': parts.catalog.adapters.read_seconds, 'tier="disk"': engine.copy_seconds}
    yield _histogram("adapter_load_seconds", "From the source to the disk, and from there to the device.", tiers)


def _adapters(state: State, parts: Parts) -> Iterator[str]:
    tallies = [(f'adapter="{_escaped(name)}"', tally) for name, tally in state.tallies.by_adapter.items()]
    for field, text in (
        ("requests", "Requests that have ended."),
        ("errors", "Those that failed."),
        ("prompt_tokens", "Their prompts' tokens."),
        ("generated_tokens", "Their answers' tokens."),
    ):
        samples = [(labels, getattr(tally, field)) for labels, tally in tallies]
        yield _family(f"lorafleet_adapter_{field}_total", text, samples)

    ready, waiting = parts.catalog.whereabouts()
    room = max(parts.supervisor.engine.scheduler.pages.room, 1)
    labels = f'max_lora="{room}",running_lora_adapters="{_listed(ready)}",waiting_lora_adapters="{_listed(waiting)}"'
    yield _family("vllm:lora_requests_info", "When these lists were first seen.", [(labels, _first_seen(labels))])


def _single(name: str, text: str, value: float) -> str:
    return f"{_heading(name, text)}{name} {value}\n"


def _family(name: str, text: str, samples: Samples) -> str:
    return _heading(name, text) + "".join([f"{name}{{{labels}}} {value}\n" for labels, value in samples])


def _histogram(name: str, text: str, by_labels: dict[str, Histogram]) -> str:
    name = f"lorafleet_{name}"
    lines = [f"# HELP {name} {text}\n# TYPE {name} histogram\n"]
    for labels, histogram in by_labels.items():
        counts = list(accumulate(histogram.counts))
        braces = f"{{{labels}}}" if labels else ""
        lines += [f"{start}{n}\n" for start, n in zip(_buckets(name, labels, histogram.bounds), counts, strict=True)]
        lines.append(f"{name}_sum{braces} {histogram.sum}\n{name}_count{braces} {counts[-1]}\n")
    return "".join(lines)


@lru_cache
def _buckets(name: str, labels: str, bounds: tuple[float, ...]) -> list[str]:
    return [f'{name}_bucket{{{labels}{"," if labels else ""}le="{le}"}} ' for le in (*map(float, bounds), "+Inf")]


def _heading(name: str, text: str) -> str:
    return f"# HELP {name} {text}\n# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


@lru_cache(4)
def _listed(names: frozenset[str]) -> str:
    """A name with a comma would be read as two."""
    return _escaped(",".join(sorted([name for name in names if "," not in name])))


@lru_cache(1)
def _first_seen(labels: str) -> float:
    return time.time()


@lru_cache(1)
def _process(period: float) -> bytes:
    ProcessCollector(registry=(registry := CollectorRegistry()))
    return generate_latest(registry)
