"""The GPU table: Llama-3-8B's shape with random weights, through HTTP with streaming. It needs no network.

The targets are for one H100. `--rehearse` runs every part on a tiny shape under Triton's interpreter.
"""

import argparse
import asyncio
import json
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import torch
import uvloop

from benchmarks.harness import SERVE, serving, show
from lorafleet.bench import report
from lorafleet.bench.random_adapters import write_adapters
from lorafleet.bench.workload import Workload
from lorafleet_shard.adapters.layout import choose_layout
from lorafleet_shard.models.families import llama

LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
TOKENS_PER_SECOND = {0: 5700, 1: 5300, 32: 5100, 128: 4200}
RANK = 16


@dataclass(frozen=True)
class Scale:
    config: dict
    flags: tuple
    memory_limit: int
    reference: Workload
    counts: tuple  # of adapters; the pool holds the last
    fleet: int
    samples: int  # for each latency
    streams: Workload  # whose gaps are watched
    newcomers: Workload  # each of which brings an adapter that the server has not seen


FULL = Scale(
    LLAMA_3_8B,
    ("--device", "cuda", "--dtype", "bfloat16"),
    memory_limit=42 << 30,
    reference=Workload(256, 128, prompt_tokens=512, output_tokens=128, vocab=128_000),
    counts=(0, 1, 8, 32, 64, 128),
    fleet=2000,
    samples=9,
    streams=Workload(32, 32, prompt_tokens=512, output_tokens=600, vocab=128_000),
    newcomers=Workload(40, 40, prompt_tokens=8, output_tokens=1, rate=10),
)
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1, "vocab_size": 64}
TINY = Scale(
    LLAMA_3_8B | ONE_HEAD | {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 64},
    ("--device", "cpu", "--max-batch-size", 2, "--max-batch-prefill-tokens", 4),
    memory_limit=64 << 20,
    reference=Workload(2, 2, prompt_tokens=2, output_tokens=2, vocab=64),
    counts=(0, 2),
    fleet=6,
    samples=1,
    streams=Workload(1, 1, prompt_tokens=2, output_tokens=3, vocab=64),
    newcomers=Workload(1, 1, prompt_tokens=2, output_tokens=1, vocab=64, rate=10),
)


def load(server, scale, names):
    if names:
        server.run(replace(scale.newcomers, requests=len(names), concurrency=8, rate=None), names)


def throughput(server, scale, names, rounds):
    """Returns each count's middle run, or the slower of two."""
    load(server, scale, names[: scale.counts[-1]])
    server.run(replace(scale.reference, requests=scale.reference.concurrency, output_tokens=2), [])
    results = [[server.run(scale.reference, names[:count]) for count in scale.counts] for _ in range(rounds)]
    medians = []
    for count, runs in zip(scale.counts, zip(*results, strict=True), strict=True):
        rates = [run.output_tokens_per_second for run in runs]
        show(f"Output tokens/s, {count} adapters", rates, least=TOKENS_PER_SECOND.get(count))
        medians.append(runs[rates.index(sorted(rates)[(rounds - 1) // 2])])
    return medians


def latency(server, scale, names, unseen):
    single = replace(scale.reference, requests=1, concurrency=1)
    load(server, scale, names[:1])
    for what, models, most in ("the base", [], None), ("an adapter", names[:1], 6.4):
        times = [server.run(single, models).per_token_ms.p50 for _ in range(scale.samples)]
        show(f"One request with {what}, ms per token", times, most=most, digits=2)

    def first_token(what, adapters, most):
        times = []
        for name in adapters:
            time.sleep(0.05)
            times.append(server.run(replace(single, output_tokens=1), [name]).first_token_ms.p50)
        show(f"First token with {what}, ms", times, most=most, digits=1)

    cold = [unseen.pop() for _ in range(scale.samples)]
    first_token("a loaded adapter", names[:1] * scale.samples, 25)
    first_token("a new adapter, its PEFT file in the page cache", cold, 120)
    load(server, scale, names[: scale.counts[-1]])
    first_token("an evicted adapter, from its packed file", cold, 120)


def gaps(server, scale, names, unseen, rounds):
    async def disturbed(newcomers):
        both = server.measure(scale.streams, own), server.measure(scale.newcomers, newcomers)
        return (await asyncio.gather(*both))[0]

    load(server, scale, own := names[: scale.streams.requests])
    quiet, loading = [], []
    for _ in range(rounds):
        quiet.append(server.run(scale.streams, own).gap_ms.p99)
        loading.append(uvloop.run(disturbed([unseen.pop() for _ in range(scale.newcomers.requests)])).gap_ms.p99)
    without = show("p99 gap between tokens, ms", quiet, digits=1)
    during = show(f"The same while {scale.newcomers.rate:g} new adapters load each second, ms", loading, digits=1)
    show("  as a ratio", [during / without], most=1.5, digits=2)


def zipf(server, scale, names):
    traffic, rates = replace(scale.reference, choice="zipf"), []
    load(server, scale, names[: scale.counts[-1]])
    for count in scale.counts[-1], scale.fleet:
        if count == scale.fleet:  # so that both caches are full and evicting, as in a server that has run for long
            server.run(replace(traffic, requests=2 * traffic.requests, seed=1), names)
        run = server.run(replace(traffic, requests=3 * traffic.requests), names[:count])
        rates.append(show(f"Output tokens/s, Zipf over {count:,} adapters", [run.output_tokens_per_second]))
    show("  as a ratio", [rates[1] / rates[0]], least=0.9, digits=2)


def main(flags, folder):
    scale, env = (TINY, {"TRITON_INTERPRET": "1"}) if flags.rehearse else (FULL, {})
    if not flags.rehearse and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU. Without one, try: make bench-gpu ARGS=--rehearse")
    (folder / "config.json").write_text(json.dumps(scale.config))
    names = write_adapters(str(folder), folder / "adapters", scale.fleet, RANK, weight_files=8)
    model = llama(scale.config)
    layout = choose_layout(model, triton=True)
    pool = (scale.counts[-1] * layout.pages(model, RANK) + 0.5) * layout.page_elements * (4 if flags.rehearse else 2)
    command = [*SERVE, folder, "--load-format", "dummy", "--adapter-dir", folder / "adapters", *scale.flags]
    command += ["--memory-limit", scale.memory_limit, "--adapter-memory-fraction", pool / scale.memory_limit]
    command += ["--cache-dir", folder / "cache"]

    if "start" in flags.parts:
        with serving(*command, env=env) as server:
            show("First start, which compiles what is not cached, s", [server.start_seconds], digits=1)
    with serving(*command, env=env) as server:
        if "start" in flags.parts:
            show("Start to ready with the kernels cached, s", [server.start_seconds], most=30, digits=1)
        unseen = names[scale.counts[-1] :]
        if "throughput" in flags.parts:
            runs = throughput(server, scale, names, flags.rounds)
            print(report.table(runs), flush=True)
            if flags.json:
                flags.json.write_bytes(msgspec.json.encode(runs))
            if flags.plot:
                title = "Rehearsal" if flags.rehearse else f"Llama-3-8B's shape on one {torch.cuda.get_device_name()}"
                report.plot({"lorafleet": runs}, flags.plot, title)
        if "latency" in flags.parts:
            latency(server, scale, names, unseen)
        if "gaps" in flags.parts:
            gaps(server, scale, names, unseen, flags.rounds)
        if "zipf" in flags.parts:
            zipf(server, scale, names)


if __name__ == "__main__":
    parts = ["start", "throughput", "latency", "gaps", "zipf"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--json", type=Path, help="the throughput runs' figures")
    parser.add_argument("--plot", type=Path, help="throughput against the number of adapters")
    with tempfile.TemporaryDirectory() as scratch:
        began = time.monotonic()
        main(parser.parse_args(), Path(scratch))
        show("All of this took, s", [time.monotonic() - began], most=480)
