"""The kernels for the processors that the other tests do not run on. See `tests.support.cpu_target`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from lorafleet_shard.kernels.cpu import target
from tests.support.server import environment

FULL = "every_height or odd_sizes"
# The tests to run, a multiply-add on whole registers, and a use of the stack.
TARGETS = {
    "avx512": (FULL, r"vfmadd\w+ps.*%zmm", r"mm.*\(%rsp\)|\(%rsp\).*mm"),
    "avx2": (FULL, r"vfmadd\w+ps.*%ymm", r"mm.*\(%rsp\)|\(%rsp\).*mm"),
    "neon": (FULL, r"fmla\s+v\d+\.4s", r"\bq\d+, \[sp"),
    "sse2": (
        "(rounded_like and not bfloat16) or odd_sizes",
        None,
        None,
    ),  # it differs in having no instruction for float16
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [name for name in TARGETS if name != target.current().name])
def test_another_targets_kernels_are_right_and_keep_their_tile_in_registers(name, tmp_path):
    [tested] = (one for one in target.TARGETS if one.name == name)
    tests, multiply_add, spill = TARGETS[name]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "tests.support.cpu_target",
        Path(__file__).parent,
        "-k",
        tests,
    ]
    variables = {"TESTED_TARGET": name, "ASSEMBLY": str(tmp_path), "LORAFLEET_KERNEL_CACHE": str(tmp_path / "cache")}
    run = subprocess.run([*command, "--timeout", "0"], env=environment(**variables), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-2000:]

    if spill:
        blocks = re.split(r"^\.LBB\w+:", (tmp_path / "matmul.matmul.float16.s").read_text(), flags=re.MULTILINE)
        hottest = max(blocks, key=lambda block: len(re.findall(multiply_add, block)))
        assert len(re.findall(multiply_add, hottest)) == 8 * tested.rows * tested.panel // tested.lanes
        assert not re.search(spill, hottest)
