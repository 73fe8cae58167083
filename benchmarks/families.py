"""Each family of `shapes` on this CPU, with random weights and 8 adapters, beside Transformers with PEFT.

The load is that of `benchmarks.cpu`. PEFT cannot mix adapters on experts in a batch, so it takes those one at a time.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks import peers
from benchmarks.cpu import BATCHED, Case, served, show_throughput
from benchmarks.shapes import SHAPES
from lorafleet.cli import DEMO_MODEL
from lorafleet.cli.bench.random_adapters import write_adapters
from lorafleet.launch import hub


def write_model(config, folder):
    """In bfloat16, as published models are."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    model.bfloat16().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(hub.model_folder(DEMO_MODEL, hub.EVERYTHING)).save_pretrained(folder)
    print(f"\n{config['model_type']}, with {model.num_parameters() / 1e6:.0f} million weights", flush=True)


def measure(config, folder, rounds):
    model = folder / "model"
    adapters = folder / "adapters"
    write_model(config, model)
    names = write_adapters(str(model), adapters, BATCHED.concurrency)
    with peers.lorafleet(peers.ROOT, model, "--adapter-dir", adapters) as server:
        mixed = partial(peers.generate, peers.transformers_peft(model, adapters, names), adapter_names=names)
        cases = {
            "lorafleet, 8 adapters": served(server, BATCHED, names),
            "Transformers + PEFT, 8 adapters": Case(BATCHED, mixed),
        }
        if hub.read_model_config(str(model)).expert_layers:
            own = write_adapters(str(model), adapters / "experts", BATCHED.concurrency, experts=True)
            alone = partial(peers.generate, peers.transformers_peft(model, adapters / "experts", own[:1]))
            cases["lorafleet, 8 adapters on experts"] = served(server, BATCHED, [f"experts/{name}" for name in own])
            cases["Transformers + PEFT, 8 adapters on experts"] = Case(replace(BATCHED, concurrency=1), alone)
        show_throughput(cases, rounds, has_targets=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    for name in flags.shapes:
        with tempfile.TemporaryDirectory() as scratch:
            measure(SHAPES[name].cpu, Path(scratch), flags.rounds)
