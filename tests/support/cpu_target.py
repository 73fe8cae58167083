"""A pytest plugin that runs the CPU's kernels as they are for $TESTED_TARGET, and saves their assembly in $ASSEMBLY.

A target that this processor cannot run keeps its lanes and tiles, which LLVM then spreads over this one's registers.
"""

import os
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm

from lorafleet_shard.kernels.cpu import target

[TESTED] = (one for one in target.TARGETS if one.name == os.environ["TESTED_TARGET"])
if TESTED in target.runnable():
    os.environ[target.VARIABLE] = TESTED.name
else:
    host = target.current()
    stand_in = replace(TESTED, name="stand-in", triple=host.triple, cpu=host.cpu)
    target.current = lambda: stand_in

from lorafleet_shard.kernels.cpu import compiler  # noqa: E402 (the source reads the target as it is imported)


def compile_and_save(name, element, compile_kernel=compiler.compile_kernel):
    module, arguments = compile_kernel(name, element)
    machine = TESTED.machine()
    copy = llvm.parse_assembly(str(module))
    copy.triple, copy.data_layout = machine.triple, str(machine.target_data)
    Path(os.environ["ASSEMBLY"], f"{name}.{element}.s").write_text(machine.emit_assembly(copy))
    return module, arguments


compiler.compile_kernel = compile_and_save
