"""The two ways to write a kernel's functions: in Numba's Python, or as LLVM instructions."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from llvmlite import ir
from numba import njit
from numba.core import cgutils
from numba.extending import intrinsic

# No fast-math flag here lets LLVM assume that a value is finite: NaN must reach the logits, where it is reported.
# Everything is inlined into its kernel, so that tiles stay in registers and constants fold.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}, "forceinline": True}
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOAT = ir.FloatType()

inline = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)


class Value(NamedTuple):
    ir: Any  # LLVM's
    type: Any  # Numba's


def instruction(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function that emits LLVM IR callable from a kernel. It gets the builder, and a `Value` for each argument.

    `result` takes the arguments' Numba types, and gives that of the result.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            emitted = emit(builder, *map(Value, values, signature.args))
            return context.get_dummy_value() if emitted is None else emitted

        @wraps(emit)
        def infer(_: Any, *types: Any) -> Any:
            return result(*types)(*types), lower

        return intrinsic(prefer_literal=True)(infer)

    return decorate


def call(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    """Calls one of LLVM's own functions, or one of the C library's."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **flags)


def shaped(like: Any, element: Any) -> Any:
    """The LLVM type with as many lanes as this value has, if it is a vector."""
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def constant(like: Any, value: float) -> Any:
    """The value in every lane."""
    return like.type([value] * like.type.count if isinstance(like.type, ir.VectorType) else value)


@inline
def share(job: int, jobs: int, total: int) -> tuple[int, int]:
    """The start and the stop of one job's even share of `total` things."""
    return job * total // jobs, (job + 1) * total // jobs


@inline
def ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size
