"""Prometheus metrics, read from the engine at each scrape.

The Gateway API Inference Extension's endpoint picker scrapes every 50 ms, and a scrape runs on the event loop.
prometheus_client's objects would take several milliseconds for these series, so the text is written here.
"""

import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from lorafleet_router.api.http.middleware import ENGINE, bearer_key
from lorafleet_router.engine import Engine, EngineStats
from lorafleet_router.telemetry.histogram import Histogram

routes = web.RouteTableDef()
PROCESS_SECONDS = 5  # between looks at /proc, where counting thousands of descriptors takes milliseconds
Samples = Iterable[tuple[str, float]]  # each with its labels, as text


@routes.get("/metrics")
async def metrics(http: web.Request) -> web.Response:
    """Prometheus text."""
    engine = http.app[ENGINE]
    names = engine.settings.metrics_names == "public" or engine.is_operator(bearer_key(http))
    return web.Response(
        body=scrape(engine, names), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    )


def scrape(engine: Engine, names: bool) -> bytes:
    """Without `names`, the series that name an adapter are left out."""
    families = list(_requests(engine))
    if engine.is_started:
        stats = engine.stats()
        families += _load(stats)
        families += _times(stats)
        if names:
            families += _adapters(engine, stats)
    return "".join(families).encode(errors="replace") + _process(time.monotonic() // PROCESS_SECONDS)


def _requests(engine: Engine) -> Iterator[str]:
    ended = engine.request_metrics
    yield _single("lorafleet_healthy", "1 if it can generate now.", 0 if engine.unhealthy_reason else 1)
    yield _single("lorafleet_log_lines_dropped_total", "Lines that nobody read.", engine.dropped_log_lines)
    yield _single("lorafleet_requests_total", "Requests for tokens that have ended.", ended.requests)
    errors = ((f'cause="{cause}"', count) for cause, count in ended.errors.items())
    yield _family("lorafleet_request_errors_total", "Those that failed or were cancelled.", errors)
    yield _histogram("request_duration_seconds", "Of the requests that succeeded.", {"": ended.request_seconds})
    yield _histogram("time_per_output_token_seconds", "A request's mean after its first.", {"": ended.token_seconds})


def _load(stats: EngineStats) -> Iterator[str]:
    totals = stats.totals
    for name, text, value in (
        ("requests_waiting", "Open requests that hold no row.", stats.requests_waiting),
        ("requests_running", "Requests that hold a row.", stats.requests_running),
        ("kv_blocks", "Blocks in the KV cache.", stats.kv_blocks),
        ("kv_blocks_in_use", "Blocks held by sequences, not merely cached.", stats.kv_blocks_in_use),
        ("adapter_pages", "Pages in the adapter pool.", stats.adapter_pages),
        ("adapter_pages_in_use", "Pages of adapters that are running or loading.", stats.adapter_pages_in_use),
        ("adapters_resident", "Adapters in the pool.", stats.adapters_resident),
        ("adapter_cache_bytes", "Packed adapters on disk.", stats.adapter_cache_bytes),
        (
            "adapter_cache_bytes_in_use",
            "Packed adapters that open requests refer to.",
            stats.adapter_cache_bytes_in_use,
        ),
        ("steps_total", "Steps with tokens in them.", totals.steps),
        ("prompt_tokens_total", "Prompt tokens admitted.", totals.prompt_tokens),
        ("cached_prompt_tokens_total", "Prompt tokens found in the prefix cache.", totals.cached_tokens),
        ("generated_tokens_total", "Tokens generated.", totals.generated_tokens),
        ("preemptions_total", "Sequences put back in their queue.", totals.preemptions),
        ("adapter_loads_total", "Adapters copied into the pool.", totals.adapter_loads),
        ("adapter_evictions_total", "Adapters that made way for another.", totals.adapter_evictions),
        ("shard_restarts_total", "Attempts to start new shards.", stats.shard_restarts),
    ):
        yield _single(f"lorafleet_{name}", text, value)
    pids = ((f'pid="{pid}",shard="{number}"', 1) for number, pid in enumerate(stats.shard_pids))
    yield _family("lorafleet_shard_info", "Each shard's process.", pids)

    # What the Gateway API Inference Extension reads, under the names that it has from vLLM.
    yield _single("vllm:num_requests_waiting", "As lorafleet_requests_waiting.", stats.requests_waiting)
    yield _single("vllm:num_requests_running", "As lorafleet_requests_running.", stats.requests_running)
    usage = stats.kv_blocks_in_use / stats.kv_blocks
    yield _single("vllm:kv_cache_usage_perc", "The share of blocks in use, from 0 to 1.", usage)
    shape = f'block_size="{stats.block_tokens}",num_gpu_blocks="{stats.kv_blocks}"'
    yield _family("vllm:cache_config_info", "The KV cache's shape.", [(shape, 1)])


def _times(stats: EngineStats) -> Iterator[str]:
    yield _histogram("queue_seconds", "From admission to the first step.", {"": stats.queue_seconds})
    yield _histogram("time_to_first_token_seconds", "From a request's arrival.", {"": stats.first_token_seconds})
    yield _histogram("batch_size", "Rows in a step.", {"": stats.batch_size})
    tiers = {'tier="source"': stats.adapter_read_seconds, 'tier="disk"': stats.adapter_copy_seconds}
    yield _histogram("adapter_load_seconds", "From the source to the disk, and from there to the device.", tiers)


def _adapters(engine: Engine, stats: EngineStats) -> Iterator[str]:
    by_labels = [(f'adapter="{_escaped(name)}"', counts) for name, counts in engine.request_metrics.by_adapter.items()]
    for field, text in (
        ("requests", "Requests that have ended."),
        ("errors", "Those that failed."),
        ("prompt_tokens", "Their prompts' tokens."),
        ("generated_tokens", "Their answers' tokens."),
    ):
        samples = [(labels, getattr(counts, field)) for labels, counts in by_labels]
        yield _family(f"lorafleet_adapter_{field}_total", text, samples)

    ready, waiting = engine.adapter_residency()
    room = max(stats.max_adapters_resident, 1)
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
    """The start of each bucket's line, which is the same at every scrape."""
    prefix = f"{labels}," if labels else ""
    return [f'{name}_bucket{{{prefix}le="{bound}"}} ' for bound in (*map(float, bounds), "+Inf")]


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
    """As in vLLM, the value of this series is the time at which its labels last changed."""
    return time.time()


@lru_cache(1)
def _process(period: float) -> bytes:
    """The standard process_* metrics. They are read again only when `period` changes."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return generate_latest(registry)
