import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import environment

KERNELS = {
    "attend",
    "merge",
    "shrink",
    "expand",
    "expand_activate",
    "activate",
    "add_norm",
    "rope_and_store",
    "adjust",
    "noise",
}


@pytest.mark.parametrize(
    ("target", "dtype", "shared_kib"),
    [("sm_80", "float16", 99), ("sm_90", "bfloat16", 227), ("gfx942", "bfloat16", 64)],  # 99 is what sm_86 has
)
def test_every_kernel_compiles_in_warm_up_and_f09_none_later(target, dtype, shared_kib):
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), target, dtype]
    run = subprocess.run(command, env=environment(), capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-5000:]
    report = json.loads(run.stdout)
    assert {name for name, _ in report["variants"]} == KERNELS
    assert max(shared for _, shared in report["variants"]) <= shared_kib * 1024
    assert report["late"] == 0
