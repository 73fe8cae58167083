"""What each thread of the team runs: a list of launches, in order, taking jobs from each until none is left."""

from typing import Any

from llvmlite import ir
from numba import types

from lorafleet_shard.kernels.cpu.source import ARGUMENTS, DONE, FUNCTION, JOBS, LAUNCH_WORDS, TAKEN
from lorafleet_shard.kernels.cpu.source.jit import INT32, INT64, Value, call, inline, instruction
from lorafleet_shard.kernels.cpu.source.pointers import Longs

SPINS = 20_000  # some microseconds. A longer wait suggests that the other thread has lost its core


@inline
def work(launch: Longs) -> None:
    """A launch ends when its jobs are done, not when all threads have arrived, so a late thread holds nobody up."""
    while launch[FUNCTION]:
        jobs = launch[JOBS]
        job = _count_up(launch + TAKEN)
        while job < jobs:
            _call_kernel(launch[FUNCTION], job, jobs, launch + ARGUMENTS)
            _count_up(launch + DONE)
            job = _count_up(launch + TAKEN)
        spins = 0
        while _read_count(launch + DONE) < jobs:
            spins += 1
            if spins > SPINS:
                _yield_core()
        launch = launch + LAUNCH_WORDS


@instruction(lambda counter: types.int64)
def _count_up(builder: Any, counter: Value) -> Any:
    """Returns the count from before. A thread that then reads the counter also sees all that this one wrote."""
    return builder.atomic_rmw("add", counter.ir, INT64(1), "acq_rel")


@instruction(lambda counter: types.int64)
def _read_count(builder: Any, counter: Value) -> Any:
    return builder.load_atomic(counter.ir, "acquire", align=8)


@instruction(lambda address, job, jobs, arguments: types.none)
def _call_kernel(builder: Any, address: Value, job: Value, jobs: Value, arguments: Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [INT64, INT64, arguments.ir.type])
    builder.call(builder.inttoptr(address.ir, kind.as_pointer()), [job.ir, jobs.ir, arguments.ir])


@instruction(lambda: types.none)
def _yield_core(builder: Any) -> None:
    call(builder, "sched_yield", INT32)
