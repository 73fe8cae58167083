"""The loop that each thread of the pool runs: it goes through a list of launches, and helps with the jobs of each."""

from typing import Any

from llvmlite import ir
from numba import types

from lorafleet_shard.kernels.cpu.source import ARGUMENTS, DONE, FUNCTION, JOBS, LAUNCH_WORDS, TAKEN
from lorafleet_shard.kernels.cpu.source.jit import INT32, INT64, Value, call, inline, instruction
from lorafleet_shard.kernels.cpu.source.pointers import Longs

# How often a thread polls at the barrier before it yields its core, which takes some microseconds. A longer wait
# suggests that the thread that it waits for has been descheduled.
MAX_SPINS = 20_000


@inline
def work(launch: Longs) -> None:
    """Runs the launch records from this one on, up to one whose function is null.

    Threads claim jobs from an atomic counter, so a slow thread takes fewer. After each launch comes a spin barrier. It
    counts finished jobs rather than threads that have arrived, so a thread that wakes late holds nobody up.
    """
    while launch[FUNCTION]:
        jobs = launch[JOBS]
        job = _fetch_and_increment(launch + TAKEN)
        while job < jobs:
            _call_kernel(launch[FUNCTION], job, jobs, launch + ARGUMENTS)
            _fetch_and_increment(launch + DONE)
            job = _fetch_and_increment(launch + TAKEN)
        spins = 0
        while _load_acquire(launch + DONE) < jobs:
            spins += 1
            if spins > MAX_SPINS:
                _yield_core()
        launch = launch + LAUNCH_WORDS


@instruction(lambda counter: types.int64)
def _fetch_and_increment(builder: Any, counter: Value) -> Any:
    """Atomically adds 1, and returns the old count. A thread that reads the new one also sees all this one wrote."""
    return builder.atomic_rmw("add", counter.ir, INT64(1), "acq_rel")


@instruction(lambda counter: types.int64)
def _load_acquire(builder: Any, counter: Value) -> Any:
    return builder.load_atomic(counter.ir, "acquire", align=8)


@instruction(lambda address, job, jobs, arguments: types.none)
def _call_kernel(builder: Any, address: Value, job: Value, jobs: Value, arguments: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [INT64, INT64, arguments.ir.type])
    builder.call(builder.inttoptr(address.ir, signature.as_pointer()), [job.ir, jobs.ir, arguments.ir])


@instruction(lambda: types.none)
def _yield_core(builder: Any) -> None:
    call(builder, "sched_yield", INT32)
