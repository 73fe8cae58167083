"""Counts the requests that have ended: in all, by the cause of their failure, and for a bounded set of adapters."""

from collections import OrderedDict
from dataclasses import dataclass

from lorafleet_router.telemetry.histogram import TOKEN_SECONDS, Histogram
from lorafleet_router.telemetry.report import CAUSES, Report

OTHER = "(other)"
IDLE_SECONDS = 600  # before an adapter gives its series up. Any less, and each scrape could find a new set


@dataclass(slots=True)
class AdapterCounts:
    requests: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    used: float = 0


class RequestMetrics:
    def __init__(self, most_adapters: int) -> None:
        self.requests = 0
        self.errors = dict.fromkeys(CAUSES, 0)
        self.request_seconds = Histogram()
        self.token_seconds = Histogram(TOKEN_SECONDS)
        self._adapters: OrderedDict[str, AdapterCounts] = OrderedDict()  # least recently used first
        self._other = AdapterCounts()
        self._most = most_adapters

    @property
    def by_adapter(self) -> dict[str, AdapterCounts]:
        return {**self._adapters, OTHER: self._other}

    def add(self, report: Report, adapter: str | None) -> None:
        """`adapter` is None if the request named nothing that exists."""
        tally = self._tally(adapter, report.ended)
        self.requests += 1
        tally.requests += 1
        tally.errors += report.failed
        if report.cause:
            self.errors[report.cause] += 1
        if not (generation := report.generation):
            return
        tally.prompt_tokens += generation.prompt_tokens
        tally.generated_tokens += generation.produced_tokens
        if not report.cause:
            self.request_seconds.observe(report.ended - report.began)
            if (gaps := max(choice.new_tokens for choice in generation.choices) - 1) > 0:
                self.token_seconds.observe((report.ended - generation.queue.first_token) / gaps)

    def _tally(self, adapter: str | None, now: float) -> AdapterCounts:
        if adapter is None or adapter == OTHER:
            return self._other
        if adapter not in self._adapters and len(self._adapters) >= self._most:
            if not self._adapters or now - next(iter(self._adapters.values())).used < IDLE_SECONDS:
                return self._other
            self._adapters.popitem(last=False)
        tally = self._adapters[adapter] = self._adapters.pop(adapter, AdapterCounts())
        tally.used = now
        return tally
