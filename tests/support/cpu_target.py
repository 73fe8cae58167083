"""Runs tests on the CPU kernels of another target, and saves the kernels' assembly for it.

A target that this processor cannot run gets a stand-in. That has the target's lanes and tiles, which LLVM spreads over
this processor's registers, so the results show whether the kernels are right in those shapes.
"""

import multiprocessing
import os
import sys
from dataclasses import replace

import llvmlite.binding as llvm
import pytest

from lorafleet_shard import KERNEL_CACHE_VARIABLE
from lorafleet_shard.kernels.cpu import target

# They take some seconds to import, so a fork server does that once for all targets.
PRELOADED = ["torch", "transformers", "peft"]


def run_tests(tested, folder, *arguments):
    """Runs pytest with these arguments, and returns its exit code. `folder` gets `<kernel>.<dtype>.s` for each kernel.

    It takes a process of its own, since the kernels' source reads the target as it is imported.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=_main, args=(tested, folder, arguments))
    process.start()
    try:
        process.join()
    finally:
        process.kill()  # if the test timed out
    return process.exitcode


def _main(tested, folder, arguments):
    os.environ[KERNEL_CACHE_VARIABLE] = str(folder / "cache")  # empty, as only a kernel that compiles leaves assembly
    _choose_target(tested)
    _save_assembly(tested, folder)
    sys.exit(pytest.main(list(arguments)))


def _choose_target(tested):
    if tested in target.runnable():
        os.environ[target.VARIABLE] = tested.name
    else:
        host = target.current()
        stand_in = replace(tested, name="stand-in", triple=host.triple, cpu=host.cpu)
        target.current = lambda: stand_in


def _save_assembly(tested, folder):
    """Makes the compiler also put each kernel through the real target's code generator."""
    from lorafleet_shard.kernels.cpu import compiler  # only once the target is chosen

    compile_kernel = compiler.compile_kernel

    def compile_and_save(name, dtype):
        module, arguments = compile_kernel(name, dtype)
        machine = tested.machine()
        copy = llvm.parse_assembly(str(module))
        copy.triple = machine.triple
        copy.data_layout = str(machine.target_data)
        (folder / f"{name}.{dtype}.s").write_text(machine.emit_assembly(copy))
        return module, arguments

    compiler.compile_kernel = compile_and_save
