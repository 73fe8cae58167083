"""The two ways to write a part of a kernel.

An `@inline` function is ordinary Numba: Python whose types are inferred. An `@instruction` function is an intrinsic.
It runs at compile time and emits LLVM IR, for what Numba cannot express, such as a SIMD operation or an atomic.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from llvmlite import ir
from numba import njit
from numba.core import cgutils
from numba.extending import intrinsic, overload

# The fast-math flags allow fused multiply-adds and reordered sums. They leave out "nnan" and "ninf", because a NaN must
# reach the logits, where it is reported.
# Everything is inlined into its kernel, so that tiles stay in registers and constants fold.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}, "forceinline": True}
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOAT = ir.FloatType()

inline = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)


class Value(NamedTuple):
    """An argument of an `instruction`, at compile time."""

    ir: Any  # the LLVM value
    type: Any  # its Numba type


def instruction(result_type: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function that emits LLVM IR callable from a kernel.

    A kernel calls it as `f(a, b)`, and it runs as `f(builder, Value(a), Value(b))` with llvmlite's IR builder.
    `result_type` is its signature: a function from the Numba types of the arguments to that of the result.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            emitted = emit(builder, *map(Value, values, signature.args))
            return context.get_dummy_value() if emitted is None else emitted

        @wraps(emit)
        def infer(_: Any, *types: Any) -> Any:
            signature = result_type(*types)(*types)
            return signature, lower

        return intrinsic(prefer_literal=True)(infer)

    return decorate


def overload_for(kind: type, operation: Any, implementation: Callable[..., Any]) -> None:
    """Defines a Python operator or built-in in kernels, for the case that its first operand has this Numba type."""

    def choose(*operand_types: Any) -> Any:
        return implementation if isinstance(operand_types[0], kind) else None

    overload(operation, jit_options={"forceinline": True}, strict=False)(choose)


def call(builder: Any, name: str, result_type: Any, *arguments: Any, **flags: Any) -> Any:
    """Emits a call to an LLVM intrinsic or to a function of the C library."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **flags)


def shaped(like: Any, element: Any) -> Any:
    """The LLVM type `element` in the shape of the value `like`: a scalar, or a vector with as many lanes."""
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def constant(like: Any, value: float) -> Any:
    """A constant with the same LLVM type as `like`. A vector has the value in every lane."""
    if isinstance(like.type, ir.VectorType):
        return like.type([value] * like.type.count)
    return like.type(value)


@inline
def split_evenly(part: int, parts: int, total: int) -> tuple[int, int]:
    """Cuts `range(total)` into `parts` ranges of nearly equal length, and returns the start and the stop of one."""
    return part * total // parts, (part + 1) * total // parts


@inline
def ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size
