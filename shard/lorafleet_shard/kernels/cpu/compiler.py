"""Compiles a kernel's Numba source ahead of time. It is imported only when a kernel is missing from the cache.

Numba infers the types and writes LLVM IR. LLVM then optimises that for the target, rather than for the exact model of
this processor, and the result needs neither Numba nor Python to run.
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

ENTRY = "entry"  # the one symbol that an object file exports
# Loops over a tile's rows and over a run of weights must be unrolled whole, or the tile would spill to the stack.
llvm.set_option("", "-unroll-threshold=4000")
# The source's order keeps few values in registers at once. LLVM's instruction scheduler would hoist loads, and spill.
llvm.set_option("", "-enable-misched=false")


def compile_kernel(name: str, dtype: str) -> tuple[llvm.ModuleRef, str]:
    """Returns the optimised module of a kernel such as "lora.add_lora", and the `struct` format of its arguments.

    `dtype` is what its `Stored` pointers point to. Every kernel's entry has the same C signature, (job, jobs, a pointer
    to the other arguments), so that the worker loop can call any of them.
    """
    module_name, _, function_name = name.partition(".")
    kernel = getattr(importlib.import_module(f"{jit.__package__}.{module_name}"), function_name)
    hints = get_type_hints(kernel.py_func, include_extras=True)
    argument_types = [_numba_type(hint, dtype) for key, hint in hints.items() if key not in ("job", "jobs", "return")]
    unpack = pointers.unpacker(argument_types)

    def entry(job: int, jobs: int, arguments: Any) -> None:
        kernel(job, jobs, *unpack(arguments))

    module = _optimize(entry, [types.int64, types.int64, pointers.Pointer("int64")])
    struct_format = "".join("d" if argument_type == types.float32 else "q" for argument_type in argument_types)
    return module, struct_format


def compile_worker() -> llvm.ModuleRef:
    """Returns the optimised module of `source.worker`. Its entry takes the address of a list of launch records."""
    work = worker.work

    def entry(launches: Any) -> None:
        work(launches)

    return _optimize(entry, [pointers.Pointer("int64")])


def _numba_type(hint: Any, dtype: str) -> Any:
    """The type of a kernel's argument, from its annotation."""
    if hint is int:
        return types.int64
    if hint is float:
        return types.float32
    if hint == pointers.Stored:
        return pointers.Pointer(dtype)
    _, annotated_dtype = get_args(hint)
    return pointers.Pointer(annotated_dtype)


def _optimize(entry: Any, argument_types: Sequence[Any]) -> llvm.ModuleRef:
    """Has Numba write the function's IR, makes that stand alone, and runs LLVM's -O3 pipeline on it for the target."""
    compiled = cfunc(types.void(*argument_types), **jit.OPTIONS)(entry)
    machine = target.current().machine()
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = ENTRY
        elif not value.is_declaration:
            value.linkage = llvm.Linkage.internal
    # To report an exception, the entry would first take the GIL. A kernel raises only through a bug, so that call
    # becomes one to `abort`, and the optimiser drops the calls into Python that follow it.
    on_exception = module.get_function("numba_gil_ensure")
    on_exception.name = "abort"
    on_exception.add_function_attribute("noreturn")
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    if any(function.name.startswith(("numba", "NRT", "Py")) for function in module.functions):
        raise RuntimeError("a kernel must not allocate, since it runs without Numba's runtime")
    return module
