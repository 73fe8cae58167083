"""Runs `lorafleet bench` as its flags say."""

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
from lorafleet.cli.bench.workload import Workload, read_exchanges
from lorafleet_router.api.http.listener import raise_file_limit
from lorafleet_router.errors import StartError

DEFAULT_CONCURRENCY = 32
WARMUP_PROMPT_TOKENS = 8


def bench(flags: argparse.Namespace, key: str | None) -> None:
    _check_outputs(flags)
    workload = _workload(flags)
    target = Target(flags.url, key, flags.timeout)
    raise_file_limit()  # each open request takes a descriptor
    runs = uvloop.run(_run(flags, target, workload))
    print(report.table(runs))
    try:
        if flags.json:
            shown = {name: value for name, value in vars(workload).items() if name != "exchanges"}
            shown["dataset"] = flags.dataset and str(flags.dataset)
            flags.json.write_bytes(msgspec.json.format(msgspec.json.encode({"workload": shown, "runs": runs})) + b"\n")
        if flags.plot:
            report.plot({flags.url: runs}, flags.plot)
    except OSError as error:
        raise StartError(f"cannot write the report: {error}") from None
    if any(run.failed == run.requests for run in runs):
        raise StartError("every request of a run failed")


async def measure(target: Target, workload: Workload, models: Sequence[str], adapters: int) -> report.Figures:
    calls = workload.calls(models)
    with tqdm(total=len(calls), desc=f"{adapters:,} adapters", unit="request", leave=False, disable=None) as progress:
        return report.summarise(await target.send(calls, workload.concurrency, progress.update), adapters)


async def warm_up(target: Target, workload: Workload, models: Sequence[str], requests: int) -> None:
    """By the workload's own route and kind of prompt, since a server may take no other."""
    concurrency = min(workload.concurrency, DEFAULT_CONCURRENCY)
    text = [("Hello", 1)] if workload.exchanges else []
    brief = Workload(requests, concurrency, WARMUP_PROMPT_TOKENS, 1, workload.vocab, exchanges=text, chat=workload.chat)
    with tqdm(total=requests, desc="Warming up", unit="request", leave=False, disable=None) as progress:
        outcomes = await target.send(brief.calls(models), concurrency, progress.update)
    if failed := [one for one in outcomes if one.cause]:
        example = f"{failed[0].cause}, {failed[0].detail!r}"
        print(f"{len(failed):,} of {requests:,} warm-up requests failed, such as {example}", file=sys.stderr)


async def _run(flags: argparse.Namespace, target: Target, workload: Workload) -> list[report.Figures]:
    base = flags.base
    names = flags.names
    if (not names and flags.adapters != [0]) or (not base and (not names or 0 in (flags.adapters or ()))):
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
    same = ("prompt_tokens", "output_tokens", "vocab", "rate", "choice", "zipf_exponent", "chat", "seed")
    sampling = ("temperature", "top_p")
    concurrency = flags.concurrency or (flags.requests if flags.rate else DEFAULT_CONCURRENCY)
    workload = Workload(flags.requests, concurrency, **{name: getattr(flags, name) for name in (*same, *sampling)})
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
    exchanges, unusable = read_exchanges(flags.dataset.expanduser())
    if unusable:
        print(f"Left out {unusable:,} conversations that have no question with an answer", file=sys.stderr)
    if len(exchanges) < flags.requests:
        print(f"The {len(exchanges):,} conversations repeat, so the server may have them cached", file=sys.stderr)
    return replace(workload, exchanges=exchanges)


def _check_outputs(flags: argparse.Namespace) -> None:
    """Before the run, which may take long."""
    for flag, path in ("--json", flags.json), ("--plot", flags.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise StartError(f"{flag}: {path} must be a file in a folder that exists")
    if flags.plot and flags.plot.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise StartError(f"--plot: {flags.plot} must end in .svg, .png or .pdf")
    if flags.plot and not importlib.util.find_spec("matplotlib"):
        raise StartError("--plot needs matplotlib: pip install 'lorafleet[plot]'")
