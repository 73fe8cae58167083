import json
import subprocess
import sys

import pytest

from tests.support.server import ROOT, environment


@pytest.mark.interpreter
def test_the_gpu_benchmark_runs_on_a_tiny_shape(tmp_path):
    # The other two parts each start one more server, which takes longer than all of these.
    parts = ("--parts", "throughput", "latency", "gaps", "zipf", "sampled", "long", "steady", "cold", "rank")
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu",
        "--rehearse",
        "--rounds",
        "1",
        "--json",
        tmp_path / "runs",
        *parts,
    ]
    run = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    runs = json.loads((tmp_path / "runs").read_text())
    assert [(figures["adapters"], figures["output_tokens"]) for figures in runs] == [(0, 4), (2, 4)]
    for figure in "ms per token", "a loaded adapter", "in the page cache", "packed file", "p99 gap", "Zipf over 6":
        assert figure in run.stdout
    for figure in "top_p 0.9", "beside one row", "Steady arrivals", "evicted adapter under load", "of rank 32":
        assert figure in run.stdout
