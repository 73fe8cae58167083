"""The throughput of each family of `shapes` on one GPU of 80 GB, with random weights. These figures have no targets."""

import json
from dataclasses import replace

from benchmarks.gpu_scale import RANK, TINY, load_adapters
from benchmarks.harness import SERVE, serving, show
from benchmarks.shapes import SHAPES
from lorafleet.cli.bench.random_adapters import write_adapters
from lorafleet.launch import hub

EXPERT_ADAPTERS = 2  # each takes over a gigabyte, beside 61 GB of weights


def families(scale, folder, rounds, env):
    for name, shape in SHAPES.items():
        model = folder / name
        adapters = model / "adapters"
        model.mkdir()
        (model / "config.json").write_text(json.dumps(shape.tiny if scale is TINY else shape.gpu))
        names = write_adapters(str(model), adapters, scale.mixed, RANK, weight_files=2)
        loads = {"base only": [], f"{len(names)} adapters": names}
        if hub.read_model_config(str(model)).expert_layers:
            own = write_adapters(str(model), adapters / "experts", EXPERT_ADAPTERS, RANK, weight_files=1, experts=True)
            loads[f"{len(own)} adapters on experts"] = [f"experts/{one}" for one in own]
        command = [*SERVE, model, "--load-format", "dummy", "--adapter-dir", adapters, "--cache-dir", folder / "cache"]
        if scale is TINY:
            command += ["--memory-limit", scale.memory_limit]
        with serving(*command, *scale.flags, "--adapter-memory-fraction", 0.05, env=env) as server:
            server.run(replace(scale.reference, requests=scale.reference.concurrency, output_tokens=2), [])  # warm-up
            for label, models in loads.items():
                if models:
                    load_adapters(server, scale, models)
                rates = [server.run(scale.reference, models).output_tokens_per_second for _ in range(rounds)]
                show(f"Output tokens/s, {name}, {label}", rates)
