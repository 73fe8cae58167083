"""Works out a run's throughput and latencies from its results, and shows runs as a table or a plot."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lorafleet.cli.bench.client import RequestResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Percentiles:
    """The median and the 99th percentile of a latency, in milliseconds."""

    p50: float
    p99: float


@dataclass
class Failures:
    """How many requests failed for one cause, and the message of the first."""

    count: int
    example: str


@dataclass(frozen=True)
class BenchMetrics:
    """The figures of one run, under the names that --json gives them.

    Rates and latencies count the requests that succeeded, over the time that all of them took.
    """

    adapters: int
    requests: int
    seconds: float
    prompt_tokens: int
    cached_prompt_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    requests_per_second: float
    first_token_ms: Percentiles | None  # time to first token (TTFT)
    per_token_ms: Percentiles | None  # time per output token (TPOT): each request's mean, after its first token
    gap_ms: Percentiles | None  # inter-token latency (ITL): between one chunk of an answer and the next
    failures: dict[str, Failures]  # by cause
    ended_early: int = 0  # answers that stopped before their length, so that the server did less than it was asked
    without_usage: int = 0  # answers in which each chunk had to count as one token

    @property
    def failed(self) -> int:
        return sum(failures.count for failures in self.failures.values())


def summarize(results: Sequence[RequestResult], adapters: int) -> BenchMetrics:
    succeeded = [result for result in results if not result.cause]
    failures: dict[str, Failures] = {}
    for result in results:
        if result.cause:
            failures.setdefault(result.cause, Failures(count=0, example=result.detail)).count += 1
    seconds = max(result.ended for result in results) - min(result.began for result in results)
    usages = [result.usage for result in succeeded if result.usage]
    details = [usage.prompt_tokens_details for usage in usages if usage.prompt_tokens_details]
    output_tokens = sum(result.tokens for result in succeeded)
    gaps = [later - earlier for result in succeeded for earlier, later in pairwise(result.chunks)]
    return BenchMetrics(
        adapters=adapters,
        requests=len(results),
        seconds=seconds,
        prompt_tokens=sum(usage.prompt_tokens or 0 for usage in usages),
        cached_prompt_tokens=sum(detail.cached_tokens or 0 for detail in details),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        requests_per_second=len(succeeded) / seconds,
        first_token_ms=_percentiles([result.chunks[0] - result.began for result in succeeded]),
        per_token_ms=_percentiles([_seconds_per_token(result) for result in succeeded if result.tokens > 1]),
        gap_ms=_percentiles(gaps),
        failures=failures,
        ended_early=len([result for result in succeeded if result.finish_reason != "length"]),
        without_usage=len([result for result in succeeded if not result.reported_tokens]),
    )


def _seconds_per_token(result: RequestResult) -> float:
    return (result.chunks[-1] - result.chunks[0]) / (result.tokens - 1)


def _percentiles(seconds: Sequence[float]) -> Percentiles | None:
    if not seconds:
        return None
    p50, p99 = np.percentile(seconds, (50, 99)).tolist()
    return Percentiles(p50=1000 * p50, p99=1000 * p99)


def table(runs: Sequence[BenchMetrics]) -> str:
    """A row for each run, followed by notes on whatever makes a run's figures less than they seem."""
    rows = [
        ["", "", "", "Output", "Requests", "First token, ms", "Per token, ms", "Gap, ms"],
        ["Adapters", "Requests", "Failed", "tokens/s", "a second", "p50 / p99", "p50 / p99", "p50 / p99"],
        *(_row(run) for run in runs),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.rjust, row, widths)) for row in rows]
    lines += [f"With {run.adapters:,} adapters, {note}" for run in runs for note in _notes(run)]
    return "\n".join(lines)


def _row(run: BenchMetrics) -> list[str]:
    row = [f"{count:,}" for count in (run.adapters, run.requests, run.failed)]
    row += [f"{run.output_tokens_per_second:,.1f}", f"{run.requests_per_second:,.2f}"]
    for latency in (run.first_token_ms, run.per_token_ms, run.gap_ms):
        row.append(f"{latency.p50:,.1f} / {latency.p99:,.1f}" if latency else "-")
    return row


def _notes(run: BenchMetrics) -> Iterator[str]:
    for cause, failures in run.failures.items():
        yield f"{failures.count:,} failed: {cause}, such as {failures.example!r}"
    if run.cached_prompt_tokens:
        yield f"{run.cached_prompt_tokens:,} of {run.prompt_tokens:,} prompt tokens were cached"
    if run.ended_early:
        yield f"{run.ended_early:,} answers ended early; the server may not know ignore_eos"
    if run.without_usage:
        yield f"{run.without_usage:,} answers had no usage, so each chunk counts as one token"


def plot(series: Mapping[str, Sequence[BenchMetrics]], path: Path, title: str = "") -> None:
    """Draws throughput and two latencies against the number of adapters, with a colour for each server."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = figure.subplots(1, 3, width_ratios=(3, 2, 2))
    throughput, first_token, per_token = panels
    counts = sorted({run.adapters for runs in series.values() for run in runs})
    for number, (name, unordered) in enumerate(series.items()):
        runs = sorted(unordered, key=lambda run: run.adapters)
        xs = [counts.index(run.adapters) for run in runs]  # evenly spaced, whatever the counts
        color = f"C{number}"
        in_legend = number == 0  # the line styles are the same for every server
        _plot_throughput(throughput, xs, runs, color, name)
        _plot_latency(first_token, xs, [run.first_token_ms for run in runs], color, in_legend)
        _plot_latency(per_token, xs, [run.per_token_ms for run in runs], color, in_legend)
    for panel, label in zip(panels, ("Output tokens/s", "First token, ms", "Per token, ms"), strict=True):
        _, top = panel.get_ylim()
        panel.set(title=label, xlabel="Adapters", ylim=(0, 1.05 * top), xlim=(-0.4, len(counts) - 0.6))
        panel.set_xticks(range(len(counts)), [f"{count:,}" for count in counts])
        panel.grid(axis="y", alpha=0.3)
        for text in panel.legend(loc="lower right").get_texts():
            text.set_parse_math(False)  # a "$" in a URL does not begin a formula
    figure.suptitle(title)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # keeps an SVG's text as text
        figure.savefig(path)


def _plot_throughput(panel: "Axes", xs: Sequence[int], runs: Sequence[BenchMetrics], color: str, name: str) -> None:
    panel.plot(xs, [run.output_tokens_per_second for run in runs], "o-", color=color, label=name)
    for x, run in zip(xs, runs, strict=True):
        text = f"{run.output_tokens_per_second:,.0f}"
        if run.failed:
            text += f"\n{run.failed:,} failed"
        point = (x, run.output_tokens_per_second)
        panel.annotate(text, point, xytext=(0, -7), textcoords="offset points", ha="center", va="top", color=color)


def _plot_latency(
    panel: "Axes", xs: Sequence[int], latencies: Sequence[Percentiles | None], color: str, in_legend: bool
) -> None:
    medians = [latency.p50 if latency else np.nan for latency in latencies]
    tails = [latency.p99 if latency else np.nan for latency in latencies]
    panel.plot(xs, medians, "o-", color=color, label="p50" if in_legend else None)
    panel.plot(xs, tails, ".:", color=color, label="p99" if in_legend else None)
