"""Runs `lorafleet bench`: checks its flags, measures one run for each number of adapters, and writes the report."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import uvloop
from tqdm import tqdm

from lorafleet.cli.bench import report
from lorafleet.cli.bench.client import Target
from lorafleet.cli.bench.dataset import Sample, read_dataset
from lorafleet.cli.bench.workload import Workload
from lorafleet_router.api.http.listener import raise_file_limit
from lorafleet_router.errors import StartError

DEFAULT_CONCURRENCY = 32
WARMUP_PROMPT_TOKENS = 8


def bench(flags: argparse.Namespace, key: str | None) -> None:
    _check_outputs(flags)
    workload = _workload(flags)
    target = Target(flags.url, key, flags.timeout)
    raise_file_limit()  # each open request takes a descriptor
    runs = uvloop.run(_sweep(flags, target, workload))
    print(report.table(runs))
    try:
        if flags.json:
            _write_json(flags, workload, runs)
        if flags.plot:
            report.plot({flags.url: runs}, flags.plot)
    except OSError as error:
        raise StartError(f"cannot write the report: {error}") from None
    if any(run.failed == run.requests for run in runs):
        raise StartError("every request of a run failed")


async def measure(target: Target, workload: Workload, models: Sequence[str], adapters: int) -> report.BenchMetrics:
    """One run, whose requests are spread over `models`. `adapters` is the number that labels it in the report."""
    requests = workload.make_requests(models)
    label = f"{adapters:,} adapters"
    with tqdm(total=len(requests), desc=label, unit="request", leave=False, disable=None) as progress:
        results = await target.send(requests, workload.concurrency, progress.update)
    return report.summarize(results, adapters)


async def warm_up(target: Target, workload: Workload, models: Sequence[str], requests: int) -> None:
    """Sends one-token requests, by the workload's own route and kind of prompt, since a server may take no other."""
    brief = Workload(
        requests=requests,
        concurrency=min(workload.concurrency, DEFAULT_CONCURRENCY),
        prompt_tokens=WARMUP_PROMPT_TOKENS,
        output_tokens=1,
        vocab=workload.vocab,
        samples=[Sample("Hello", 1)] if workload.samples else [],
        chat=workload.chat,
    )
    with tqdm(total=requests, desc="Warming up", unit="request", leave=False, disable=None) as progress:
        results = await target.send(brief.make_requests(models), brief.concurrency, progress.update)
    if failed := [result for result in results if result.cause]:
        example = f"{failed[0].cause}, {failed[0].detail!r}"
        print(f"{len(failed):,} of {requests:,} warm-up requests failed, such as {example}", file=sys.stderr)


async def _sweep(flags: argparse.Namespace, target: Target, workload: Workload) -> list[report.BenchMetrics]:
    """One run for each number in --adapters."""
    base = flags.base
    names = flags.names
    # The server is asked only for what the flags leave out, since not every server lists its models.
    needs_names = not names and flags.adapters != [0]
    needs_base = not base and (not names or 0 in (flags.adapters or ()))
    if needs_names or needs_base:
        listed = await target.models()
        base = base or next((model.id for model in listed if not model.parent), None)
        names = names or [model.id for model in listed if model.parent]
    counts = flags.adapters or [len(names)]
    if max(counts) > len(names or ()):
        raise StartError(f"--adapters is {max(counts):,}, but {len(names):,} are known; list them with --names")
    if 0 in counts and not base:
        raise StartError("the server lists no base model; name it with --base")
    runs = []
    for count in counts:
        models = names[:count] if count else [base]
        await warm_up(target, workload, models, len(models) if flags.warmup is None else flags.warmup)
        runs.append(await measure(target, workload, models, count))
    return runs


def _workload(flags: argparse.Namespace) -> Workload:
    default_concurrency = flags.requests if flags.rate else DEFAULT_CONCURRENCY
    workload = Workload(
        requests=flags.requests,
        concurrency=flags.concurrency or default_concurrency,
        prompt_tokens=flags.prompt_tokens,
        output_tokens=flags.output_tokens,
        vocab=flags.vocab,
        rate=flags.rate,
        choice=flags.choice,
        zipf_exponent=flags.zipf_exponent,
        chat=flags.chat,
        seed=flags.seed,
        temperature=flags.temperature,
        top_p=flags.top_p,
    )
    if workload.top_p < 1 and not workload.temperature:
        raise StartError("--top-p needs a --temperature above 0, because greedy requests do not sample")
    if workload.choice != "zipf" and workload.zipf_exponent != Workload.zipf_exponent:
        raise StartError("--zipf-exponent needs --choice zipf")
    if flags.dataset and (workload.prompt_tokens, workload.vocab) != (Workload.prompt_tokens, Workload.vocab):
        raise StartError("--prompt-tokens and --vocab are for random prompts, and --dataset brings its own")
    if not flags.dataset:
        if flags.chat:
            raise StartError("--chat needs --dataset, because random prompts are token ids")
        return workload
    samples, unusable = read_dataset(flags.dataset.expanduser())
    if unusable:
        print(f"Left out {unusable:,} conversations that have no question with an answer", file=sys.stderr)
    if len(samples) < flags.requests:
        print(f"The {len(samples):,} conversations repeat, so the server may have them cached", file=sys.stderr)
    return replace(workload, samples=samples)


def _write_json(flags: argparse.Namespace, workload: Workload, runs: Sequence[report.BenchMetrics]) -> None:
    shown = {name: value for name, value in vars(workload).items() if name != "samples"}
    shown["dataset"] = str(flags.dataset) if flags.dataset else None
    encoded = msgspec.json.encode({"workload": shown, "runs": runs})
    flags.json.write_bytes(msgspec.json.format(encoded) + b"\n")


def _check_outputs(flags: argparse.Namespace) -> None:
    """Refuses a report that could not be written, before a run that may take long."""
    for flag, path in ("--json", flags.json), ("--plot", flags.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise StartError(f"{flag}: {path} must be a file in a folder that exists")
    if flags.plot and flags.plot.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise StartError(f"--plot: {flags.plot} must end in .svg, .png or .pdf")
    if flags.plot and not importlib.util.find_spec("matplotlib"):
        raise StartError("--plot needs matplotlib: pip install 'lorafleet[plot]'")
