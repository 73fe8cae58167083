"""From a kernel's Numba source to an object file for the target. Only a start with a cold cache imports this.

Numba infers the types and writes LLVM IR. LLVM then optimises it for the target rather than for the host, and the
result needs neither Numba nor Python to run.
"""

import importlib
import os
from collections.abc import Sequence
from typing import Any, get_args, get_type_hints

os.environ["NUMBA_OPT"] = "0"  # Numba's own optimiser would only repeat the work, for the host

import llvmlite.binding as llvm
from numba import cfunc, types

from lorafleet_shard.kernels.cpu import target
from lorafleet_shard.kernels.cpu.source import jit, pointers, worker

ENTRY = "entry"
# Loops over a tile's rows and over a run of weights must be unrolled whole, or the tile would leave its registers.
llvm.set_option("", "-unroll-threshold=4000")
# The source's order keeps few values alive at once. LLVM's scheduler would hoist loads, and spill.
llvm.set_option("", "-enable-misched=false")


def compile_kernel(name: str, element: str) -> tuple[llvm.ModuleRef, str]:
    """The optimised module of a kernel such as "lora.shrink", and the `struct` format of its arguments.

    `element` is what its `Stored` pointers point to. The module's entry takes (job, jobs, the packed arguments).
    """
    module, _, function = name.partition(".")
    kernel = getattr(importlib.import_module(f"{jit.__package__}.{module}"), function)
    hints = get_type_hints(kernel.py_func, include_extras=True)
    kinds = [_numba_type(hint, element) for key, hint in hints.items() if key not in ("job", "jobs", "return")]
    unpack = pointers.unpacker(kinds)

    def entry(job: int, jobs: int, arguments: Any) -> None:
        kernel(job, jobs, *unpack(arguments))

    layout = "".join("d" if kind == types.float32 else "q" for kind in kinds)
    return _optimise(entry, [types.int64, types.int64, pointers.Pointer("int64")]), layout


def compile_worker() -> llvm.ModuleRef:
    """Its entry takes the address of a list of launches."""
    work = worker.work

    def entry(launches: Any) -> None:
        work(launches)

    return _optimise(entry, [pointers.Pointer("int64")])


def _numba_type(hint: Any, element: str) -> Any:
    if hint is int:
        return types.int64
    if hint is float:
        return types.float32
    return pointers.Pointer(element if hint == pointers.Stored else get_args(hint)[1])


def _optimise(entry: Any, arguments: Sequence[Any]) -> llvm.ModuleRef:
    compiled = cfunc(types.void(*arguments), **jit.OPTIONS)(entry)
    machine = target.current().machine()
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = ENTRY
        elif not value.is_declaration:
            value.linkage = llvm.Linkage.internal
    # To report an exception, the entry would first take the GIL. A kernel raises only through a bug, so it aborts.
    on_exception = module.get_function("numba_gil_ensure")
    on_exception.name = "abort"
    on_exception.add_function_attribute("noreturn")
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    if any(function.name.startswith(("numba", "NRT", "Py")) for function in module.functions):
        raise RuntimeError("a kernel must not allocate, since it runs without Numba's runtime")
    return module
