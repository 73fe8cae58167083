"""SmolLM2-135M on this CPU, beside an earlier commit, Transformers with PEFT, vLLM's CPU build and llama.cpp.

Requests have 128 random prompt tokens and 64 greedy new ones: 16 of them, 8 at a time, or one request at a time.
Adapters have rank 16 on all seven projections.
The contestants take turns in each round, so that a slow minute of the machine does not fall on one alone.
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.harness import Running, show, show_ratio
from benchmarks.int4 import write_int4
from lorafleet.cli import DEMO_MODEL
from lorafleet.cli.bench.random_adapters import write_adapters
from lorafleet.cli.bench.workload import Workload
from lorafleet.launch import hub

BATCHED = Workload(requests=16, concurrency=8, prompt_tokens=128, output_tokens=64, vocab=49_000)
SINGLE = replace(BATCHED, requests=2, concurrency=1)
RELEASE = "a799811"  # the last commit without compiled CPU kernels
PEERS = ("release", "transformers", "vllm", "llama.cpp")
PARTS = ("single", "batched", "start")

# (ours, theirs, the least ratio of their output tokens/s)
TARGETS = (
    ("lorafleet, 8 adapters", f"{RELEASE}, 8 adapters", 1.6),
    ("lorafleet, base only", f"{RELEASE}, base only", 1.3),
    ("lorafleet, one request, adapter", f"{RELEASE}, one request, adapter", 1.5),
    ("lorafleet, 8 adapters", "vLLM, base only", 1),
    ("lorafleet, 8 adapters", "llama.cpp, base only", 1),
    ("lorafleet, one request, int4", "lorafleet, one request, 16 bits", 1.3),
    ("lorafleet, 8 adapters", "Transformers + PEFT, 8 adapters", 3),
    ("lorafleet, 8 adapters on experts", "Transformers + PEFT, 8 adapters on experts", 3),
    ("lorafleet, 8 adapters", "vLLM, 8 adapters", 3),
    ("lorafleet, 8 adapters", "lorafleet, base only", 0.75),
    ("lorafleet, base only", "vLLM, base only", 1.25),
)
MAX_GROWTH = 1.1  # resident memory and the time to ready may be this many times the release's


@dataclass(frozen=True)
class Case:
    """One contestant under one workload: a line of the results."""

    workload: Workload
    rate: Callable[[Workload], float]  # runs a workload, and returns its output tokens/s
    server: Running | None = None  # None for Transformers, which runs in this process


def served(server, workload, names=()):
    """A case for a running server. Requests go to the adapters with these names, or else to the base model."""
    return Case(workload, lambda load: server.run(load, names).output_tokens_per_second, server)


def served_alone(server, names=()):
    """For a peer that may poll while idle. It is paused between its turns, so that it takes no CPU time from others."""

    def rate(workload):
        server.resume()
        figures = server.run(workload, names)
        server.pause()
        return figures.output_tokens_per_second

    server.pause()
    return Case(BATCHED, rate, server)


class Contest:
    """The model, its adapters and the versions of lorafleet. A server stays up until its `stack` is closed."""

    def __init__(self, flags, folder):
        self.flags = flags
        self.folder = folder
        self.has_targets = flags.model == DEMO_MODEL and flags.num_shard == 1
        self.model = hub.model_folder(flags.model, hub.EVERYTHING)
        self.adapters = folder / "adapters"
        self.names = write_adapters(flags.model, self.adapters, BATCHED.concurrency)
        self.batched_loads = {"base only": [], "8 adapters": self.names}
        self.sources = {"lorafleet": peers.ROOT}  # the folder of each version's code
        if "release" in flags.peers:
            if peers.export_commit(RELEASE, folder / RELEASE):
                self.sources[RELEASE] = folder / RELEASE
            else:
                print(f"Left out {RELEASE}: this clone lacks that commit. `git fetch --unshallow` may bring it.")

    def serve(self, version, model=None):
        flags = ("--adapter-dir", self.adapters, "--num-shard", self.flags.num_shard)
        return peers.lorafleet(self.sources[version], model or self.model, *flags)

    def single_cases(self, versions, stack):
        """The cases with one request at a time. `versions` has a running server for each version."""
        cases = {}
        for version, server in versions.items():
            cases[f"{version}, one request, adapter"] = served(server, SINGLE, self.names[:1])
        if self.has_targets:
            int4 = stack.enter_context(self.serve("lorafleet", write_int4(self.model, self.folder / "int4")))
            cases["lorafleet, one request, 16 bits"] = served(versions["lorafleet"], SINGLE)
            cases["lorafleet, one request, int4"] = served(int4, SINGLE)
        return cases

    def batched_cases(self, versions, stack):
        """The cases with eight requests at a time."""
        cases = {}
        for label, names in self.batched_loads.items():
            for version, server in versions.items():
                cases[f"{version}, {label}"] = served(server, BATCHED, names)
        if "llama.cpp" in self.flags.peers:
            cases |= self.llama_cpp_cases(stack)
        if "vllm" in self.flags.peers:
            cases |= self.vllm_cases(stack)
        if "transformers" in self.flags.peers:
            cases |= self.transformers_cases()
        return cases

    def llama_cpp_cases(self, stack):
        if not (self.flags.llama_cpp / "build/bin/llama-server").exists():
            print("Left out llama.cpp: `make llama-cpp` builds it, with CMake and a C++ compiler.")
            return {}
        server = stack.enter_context(peers.llama_cpp(self.flags.llama_cpp, self.model, self.folder, BATCHED))
        return {"llama.cpp, base only": served_alone(server)}

    def vllm_cases(self, stack):
        if not (self.flags.vllm / "bin/vllm").exists():
            print("Left out vLLM: `make .venv-vllm/ready` installs it.")
            return {}
        cases = {}
        for label, names in self.batched_loads.items():
            server = stack.enter_context(peers.vllm(self.flags.vllm, self.model, self.adapters, names))
            cases[f"vLLM, {label}"] = served_alone(server, names)
        return cases

    def transformers_cases(self):
        base = peers.transformers_base(self.model)
        peft = peers.transformers_peft(self.model, self.adapters, self.names)
        return {
            "Transformers, base only": Case(BATCHED, partial(peers.generate, base)),
            "Transformers + PEFT, 8 adapters": Case(BATCHED, partial(peers.generate, peft, adapter_names=self.names)),
        }


def take_turn(case, cases):
    """Runs a case. Returns its output tokens/s, and the percentage of a core that the other servers took meanwhile."""
    idle = {other.server.pid: other.server for other in cases.values() if other.server}
    if case.server:
        del idle[case.server.pid]
    before = sum(server.cpu_seconds() for server in idle.values())
    began = time.monotonic()
    rate = case.rate(case.workload)
    taken = sum(server.cpu_seconds() for server in idle.values()) - before
    return rate, 100 * taken / (time.monotonic() - began)


def show_throughput(cases, rounds, has_targets):
    for case in cases.values():  # a short run to warm up
        case.rate(replace(case.workload, requests=case.workload.concurrency, output_tokens=4))
    rates = {name: [] for name in cases}
    idle_shares = []
    for _ in range(rounds):
        for name, case in cases.items():
            rate, idle_share = take_turn(case, cases)
            rates[name].append(rate)
            idle_shares.append(idle_share)
    for name, values in rates.items():
        show(f"Output tokens/s: {name}", values, digits=1)
    show("What the idle servers took during a turn, % of a core", idle_shares, digits=1)
    for ours, theirs, least in TARGETS:
        if ours in rates and theirs in rates:
            show_ratio(f"{ours} / {theirs}", rates[ours], rates[theirs], least=least if has_targets else None)


def show_cost(what, values, has_targets):
    """Shows a figure of which less is better. `values` has a list of measurements for each version."""
    for version, own in values.items():
        show(f"{what}: {version}", own, digits=1)
    if RELEASE in values:
        most = MAX_GROWTH if has_targets else None
        show_ratio(f"  lorafleet / {RELEASE}", values["lorafleet"], values[RELEASE], most=most)


def show_start(contest, rounds):
    seconds = {version: [] for version in contest.sources}
    for _ in range(rounds):
        for version, own in seconds.items():
            with contest.serve(version) as server:
                own.append(server.start_seconds)
    show_cost("Start to ready once cached, s", seconds, contest.has_targets)


def main(flags, folder):
    contest = Contest(flags, folder)
    with contextlib.ExitStack() as servers:
        versions = {version: servers.enter_context(contest.serve(version)) for version in contest.sources}
        for version, server in versions.items():
            peers.check_source(server, contest.sources[version])
        for part, cases in ("single", contest.single_cases), ("batched", contest.batched_cases):
            if part in flags.parts:
                with contextlib.ExitStack() as own_servers:
                    show_throughput(cases(versions, own_servers), flags.rounds, contest.has_targets)
        memory = {version: [server.resident_bytes() / 2**20] for version, server in versions.items()}
        show_cost("Resident memory of all its processes, MiB", memory, contest.has_targets)
    if "start" in flags.parts:  # the servers above have filled the caches
        show_start(contest, flags.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help=f"release is commit {RELEASE}")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default=DEMO_MODEL, help="another one has no targets")
    parser.add_argument("--num-shard", type=int, default=1)
    parser.add_argument("--vllm", metavar="DIR", type=Path, default=peers.ROOT / ".venv-vllm")
    parser.add_argument("--llama-cpp", metavar="DIR", type=Path, default=peers.ROOT / ".venv-llama")
    with tempfile.TemporaryDirectory() as scratch:
        started = time.monotonic()
        main(parser.parse_args(), Path(scratch))
        show("All of this took, s", [time.monotonic() - started])
