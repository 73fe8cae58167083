"""From the outcomes of a run to its figures, and from figures to a table or a plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from lorafleet.cli.bench.client import Outcome


@dataclass(frozen=True)
class Spread:
    """In milliseconds."""

    p50: float
    p99: float


@dataclass
class Failures:
    count: int
    example: str


@dataclass(frozen=True)
class Figures:
    """Rates and latencies count the requests that succeeded, over the time that all of them took."""

    adapters: int
    requests: int
    seconds: float
    prompt_tokens: int
    cached_prompt_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    requests_per_second: float
    first_token_ms: Spread | None
    per_token_ms: Spread | None  # each request's mean, after its first token
    gap_ms: Spread | None  # between any two chunks of an answer
    failures: dict[str, Failures]
    ended_early: int = 0  # answers that stopped before their length, so that the server did less than it was asked
    without_usage: int = 0  # answers in which each chunk had to count as one token

    @property
    def failed(self) -> int:
        return sum(failures.count for failures in self.failures.values())


def summarise(outcomes: Sequence[Outcome], adapters: int) -> Figures:
    good = [one for one in outcomes if not one.cause]
    failures = dict[str, Failures]()
    for one in outcomes:
        if one.cause:
            failures.setdefault(one.cause, Failures(0, one.detail)).count += 1
    seconds = max(one.ended for one in outcomes) - min(one.began for one in outcomes)
    usages = [one.usage for one in good if one.usage]
    tokens = sum(one.tokens for one in good)
    return Figures(
        adapters=adapters,
        requests=len(outcomes),
        seconds=seconds,
        prompt_tokens=sum(usage.prompt_tokens or 0 for usage in usages),
        cached_prompt_tokens=sum(d.cached_tokens or 0 for usage in usages if (d := usage.prompt_tokens_details)),
        output_tokens=tokens,
        output_tokens_per_second=tokens / seconds,
        requests_per_second=len(good) / seconds,
        first_token_ms=_spread([one.chunks[0] - one.began for one in good]),
        per_token_ms=_spread([(one.chunks[-1] - one.chunks[0]) / (one.tokens - 1) for one in good if one.tokens > 1]),
        gap_ms=_spread([later - earlier for one in good for earlier, later in pairwise(one.chunks)]),
        failures=failures,
        ended_early=sum(one.finish != "length" for one in good),
        without_usage=sum(not one.reported_tokens for one in good),
    )


def table(runs: Sequence[Figures]) -> str:
    rows = [
        ["", "", "", "Output", "Requests", "First token, ms", "Per token, ms", "Gap, ms"],
        ["Adapters", "Requests", "Failed", "tokens/s", "a second", *["p50 / p99"] * 3],
    ]
    notes = []
    for run in runs:
        counts = [f"{count:,}" for count in (run.adapters, run.requests, run.failed)]
        spreads = (run.first_token_ms, run.per_token_ms, run.gap_ms)
        rates = [f"{run.output_tokens_per_second:,.1f}", f"{run.requests_per_second:,.2f}"]
        rows.append([*counts, *rates, *(f"{s.p50:,.1f} / {s.p99:,.1f}" if s else "-" for s in spreads)])
        where = f"With {run.adapters:,} adapters"
        notes += [f"{where}, {f.count:,} failed: {cause}, such as {f.example!r}" for cause, f in run.failures.items()]
        if run.cached_prompt_tokens:
            notes.append(f"{where}, {run.cached_prompt_tokens:,} of {run.prompt_tokens:,} prompt tokens were cached")
        if run.ended_early:
            notes.append(f"{where}, {run.ended_early:,} answers ended early; the server may not know ignore_eos")
        if run.without_usage:
            notes.append(f"{where}, {run.without_usage:,} answers had no usage, so each chunk counts as one token")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join([*("   ".join(map(str.rjust, row, widths)) for row in rows), *notes])


def plot(series: Mapping[str, Sequence[Figures]], path: Path, title: str = "") -> None:
    """Throughput and the two latencies against the number of adapters, with a colour for each server."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    rate, first, later = panels = figure.subplots(1, 3, width_ratios=(3, 2, 2))
    counts = sorted({run.adapters for runs in series.values() for run in runs})
    for number, (name, unordered) in enumerate(series.items()):
        runs = sorted(unordered, key=lambda run: run.adapters)
        colour = f"C{number}"
        places = [counts.index(run.adapters) for run in runs]
        rate.plot(places, [run.output_tokens_per_second for run in runs], "o-", color=colour, label=name)
        for place, run in zip(places, runs, strict=True):
            text = f"{run.output_tokens_per_second:,.0f}" + f"\n{run.failed:,} failed" * bool(run.failed)
            at = (place, run.output_tokens_per_second)
            rate.annotate(text, at, (0, -7), textcoords="offset points", ha="center", va="top", color=colour)
        for panel, spreads in (first, [r.first_token_ms for r in runs]), (later, [r.per_token_ms for r in runs]):
            for which, style in ("p50", "o-"), ("p99", ".:"):
                values = [getattr(spread, which, np.nan) for spread in spreads]
                panel.plot(places, values, style, color=colour, label=None if number else which)
    for panel, label in zip(panels, ("Output tokens/s", "First token, ms", "Per token, ms"), strict=True):
        panel.set(title=label, xlabel="Adapters", ylim=(0, 1.05 * panel.get_ylim()[1]), xlim=(-0.4, len(counts) - 0.6))
        panel.set_xticks(range(len(counts)), [f"{count:,}" for count in counts])
        panel.grid(axis="y", alpha=0.3)
        for text_box in panel.legend(loc="lower right").get_texts():
            text_box.set_parse_math(False)
    figure.suptitle(title)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def _spread(seconds: Sequence[float]) -> Spread | None:
    return Spread(*(1000 * np.percentile(seconds, (50, 99))).tolist()) if seconds else None
