"""SmolLM2-135M in float32 on this CPU, beside Transformers with PEFT and, with `--vllm`, vLLM's CPU build.

16 requests of 128 random prompt tokens and 64 greedy new ones, 8 at a time; rank 16 on all seven projections.
The contestants take turns in each round, so that a slow minute of the machine does not fall on one alone.
"""

import argparse
import contextlib
import os
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from peft import PeftModel

from benchmarks.harness import SERVE, serving, show
from lorafleet import hub
from lorafleet.bench.random_adapters import write_adapters
from lorafleet.bench.workload import Workload
from lorafleet.cli import DEMO_MODEL

WORKLOAD = Workload(16, 8, prompt_tokens=128, output_tokens=64, vocab=49_000)
WARM_UP = Workload(8, 8, prompt_tokens=128, output_tokens=4, vocab=49_000)
OWN, OWN_BASE = "lorafleet, 8 adapters", "lorafleet, base only"
# (ours, theirs, the least ratio)
TARGETS = (
    (OWN, "Transformers + PEFT, 8 adapters", 3),
    (OWN, "vLLM, 8 adapters", 3),
    (OWN, OWN_BASE, 0.75),
    (OWN_BASE, "vLLM, base only", 1.25),
)


def served(server, names, workload):
    return server.run(workload, names).output_tokens_per_second


def served_alone(server, names, workload):
    """An idle vLLM polls, which would take CPU time from the others, so it is stopped between its turns."""
    os.killpg(server.pid, signal.SIGCONT)
    rate = served(server, names, workload)
    os.killpg(server.pid, signal.SIGSTOP)
    return rate


def generated(model, workload, **options):
    began, new = time.perf_counter(), workload.output_tokens
    for _ in range(workload.requests // workload.concurrency):
        ids = torch.randint(workload.vocab, (workload.concurrency, workload.prompt_tokens))
        model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), min_new_tokens=new, max_new_tokens=new, **options
        )
    return workload.requests * new / (time.perf_counter() - began)


def transformers_cases(model, folder, names):
    base, copy = (transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32) for _ in range(2))
    peft = PeftModel.from_pretrained(copy, folder / names[0], names[0])
    for name in names[1:]:
        peft.load_adapter(folder / name, name)
    return {
        "Transformers, base only": partial(generated, base),
        "Transformers + PEFT, 8 adapters": partial(generated, peft.eval(), adapter_names=names),
    }


def vllm_cases(python, model, folder, names, servers):
    """The base has a server of its own, since LoRA support slows it even when no request uses an adapter."""
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--served-model-name", "base"]
    command += ["--dtype", "float32", "--enforce-eager"]
    lora = ["--enable-lora", "--max-loras", len(names), "--max-lora-rank", 16]
    lora += ["--lora-modules", *(f"{name}={folder / name}" for name in names)]
    # Left alone, it keeps a core for its front end, which is half of a small machine.
    env = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_NO_USAGE_STATS": "1"}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    cases = {}
    for case, flags, own in ("base only", [], []), ("8 adapters", lora, names):
        server = servers.enter_context(serving(*command, *flags, env=env))
        os.killpg(server.pid, signal.SIGSTOP)
        cases[f"vLLM, {case}"] = partial(served_alone, server, own)
    return cases


def main(flags, folder, servers):
    model = hub.model_folder(flags.model, hub.EVERYTHING)
    names = write_adapters(flags.model, folder, WORKLOAD.concurrency)
    options = ("--adapter-dir", folder, "--device", "cpu", "--num-shard", flags.num_shard)
    own = servers.enter_context(serving(*SERVE, flags.model, *options))
    cases = {OWN_BASE: partial(served, own, []), OWN: partial(served, own, names)}
    if not flags.alone:
        cases |= transformers_cases(model, folder, names)
    if flags.vllm:
        cases |= vllm_cases(flags.vllm, model, folder, names, servers)
    for case in cases.values():
        case(WARM_UP)
    rounds = [{name: case(WORKLOAD) for name, case in cases.items()} for _ in range(flags.rounds)]
    for name in cases:
        show(f"Output tokens/s: {name}", [one[name] for one in rounds], digits=1)
    for ours, theirs, least in TARGETS:
        if theirs in cases:
            target = {"least": least} if (flags.model, flags.num_shard) == (DEMO_MODEL, 1) else {}
            show(f"{ours} / {theirs}", [one[ours] / one[theirs] for one in rounds], digits=2, **target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", metavar="PYTHON", help="that of an environment with vLLM's CPU build")
    parser.add_argument("--alone", action="store_true", help="leave out Transformers")
    parser.add_argument("--model", default=DEMO_MODEL, help="another one has no targets")
    parser.add_argument("--num-shard", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as adapters, contextlib.ExitStack() as stack:
        main(parser.parse_args(), Path(adapters), stack)
