"""The kernels for the processors that the other tests do not run on. See `tests.support.cpu_target`."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

from lorafleet_shard.config.quantization import RUN
from lorafleet_shard.kernels.cpu import target
from tests.support.cpu_target import run_tests


class Checks(NamedTuple):
    """What to check for one target."""

    tests: str  # those of this folder to run, as for pytest's -k
    multiply_add: str | None = None  # matches the assembly of a multiply-add on whole registers
    spill: str | None = None  # matches a vector that goes to or comes from the stack


EVERY_KERNEL = "every_height or odd_sizes"
X86_SPILL = r"mm.*\(%rsp\)|\(%rsp\).*mm"
CHECKS = {
    "avx512": Checks(EVERY_KERNEL, multiply_add=r"vfmadd\w+ps.*%zmm", spill=X86_SPILL),
    "avx2": Checks(EVERY_KERNEL, multiply_add=r"vfmadd\w+ps.*%ymm", spill=X86_SPILL),
    "neon": Checks(EVERY_KERNEL, multiply_add=r"fmla\s+v\d+\.4s", spill=r"\bq\d+, \[sp"),
    # It differs from the others in having no instruction for float16.
    "sse2": Checks("(rounded_like and not bfloat16) or odd_sizes"),
}
OTHER_TARGETS = [one for one in target.TARGETS if one.name != target.current().name]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("tested", OTHER_TARGETS, ids=lambda one: one.name)
def test_another_targets_kernels_are_right_and_keep_their_tile_in_registers(tested, tmp_path):
    checks = CHECKS[tested.name]
    assert run_tests(tested, tmp_path, "-q", str(Path(__file__).parent), "-k", checks.tests, "--timeout", "0") == 0

    if checks.spill:
        # The basic block with the most multiply-adds is the micro-kernel's loop, for a tile of full height.
        assembly = (tmp_path / "matmul.matmul.float16.s").read_text()
        blocks = re.split(r"^\.LBB\w+:", assembly, flags=re.MULTILINE)
        hottest = max(blocks, key=lambda block: len(re.findall(checks.multiply_add, block)))
        assert len(re.findall(checks.multiply_add, hottest)) == RUN * tested.rows * tested.panel // tested.lanes
        assert not re.search(checks.spill, hottest)
