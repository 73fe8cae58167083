"""Pointers as in C, as a Numba type: `p + n` moves by `n` elements, and `p[n]` reads or writes one.

A read converts any float to float32 and any integer to int64. A write converts back to the pointer's dtype.
"""

import operator
from collections.abc import Sequence
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from lorafleet_shard.kernels.cpu.source.floats import SHORT, as_float32, narrow, widen
from lorafleet_shard.kernels.cpu.source.jit import FLOAT, INT32, INT64, Value, call, instruction, overload_for

# The compiler reads a kernel's signature from these annotations.
Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int32"]
Longs = Annotated[Any, "int64"]
Bytes = Annotated[Any, "uint8"]
Stored = Annotated[Any, "stored"]  # like a template's parameter: the kernel is compiled once for each dtype in use

BYTE = ir.IntType(8)
# The LLVM type of an element in memory, by dtype. Any other dtype, such as "int4", is addressed in bytes.
FLOATING = {"float32": FLOAT, "bfloat16": SHORT, "float16": SHORT}
INTEGRAL = {"int32": INT32, "int64": INT64}


class Pointer(types.Type):
    """The Numba type of a raw pointer to elements of one dtype."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.stored_as = (FLOATING | INTEGRAL).get(dtype, BYTE)
        super().__init__(f"Pointer({dtype})")


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    """Tells Numba that a `Pointer` is a plain LLVM pointer."""

    def __init__(self, manager: Any, kind: Pointer) -> None:
        super().__init__(manager, kind, kind.stored_as.as_pointer())


@instruction(lambda pointer, count: pointer)
def _advance(builder: Any, pointer: Value, count: Value) -> Any:
    return builder.gep(pointer.ir, [count.ir])


@instruction(lambda pointer: types.float32 if pointer.dtype in FLOATING else types.int64)
def _read(builder: Any, pointer: Value) -> Any:
    value = builder.load(pointer.ir)
    if pointer.type.dtype in FLOATING:
        return widen(builder, value, pointer.type.dtype)
    return builder.sext(value, INT64)


@instruction(lambda pointer, value: types.none)
def _write(builder: Any, pointer: Value, value: Value) -> None:
    if pointer.type.dtype in FLOATING:
        stored = narrow(builder, as_float32(builder, value), pointer.type.dtype)
    else:
        stored = builder.trunc(value.ir, pointer.type.stored_as)
    builder.store(stored, pointer.ir)


overload_for(Pointer, operator.add, lambda pointer, count: _advance(pointer, count))
overload_for(Pointer, operator.getitem, lambda pointer, index: _read(_advance(pointer, index)))
overload_for(Pointer, operator.setitem, lambda pointer, index, value: _write(_advance(pointer, index), value))


@instruction(lambda pointer: types.boolean)
def is_given(builder: Any, pointer: Value) -> Any:
    """Whether the pointer is not null. A launch turns `None` into null, for an optional tensor such as a bias."""
    return cgutils.is_not_null(builder, pointer.ir)


@instruction(lambda count: Pointer("float32"))
def stack_floats(builder: Any, count: Value) -> Any:
    """Allocates float32 scratch on the stack, like `alloca`. It lasts until the job ends: never call it in a loop."""
    scratch = builder.alloca(FLOAT, count.ir)
    scratch.align = 64
    return scratch


@instruction(lambda count: Pointer("int64"))
def stack_longs(builder: Any, count: Value) -> Any:
    """As `stack_floats`, for int64."""
    return builder.alloca(INT64, count.ir)


@instruction(lambda pointer: types.none)
def prefetch(builder: Any, pointer: Value) -> None:
    """A software prefetch of one cache line. It never faults, so the address may lie outside any tensor."""
    address = builder.bitcast(pointer.ir, BYTE.as_pointer())
    for_reading = INT32(0)
    into_every_level = INT32(3)
    data_cache = INT32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_every_level, data_cache)


def unpacker(kinds: Sequence[Any]) -> Any:
    """Makes an instruction that reads a kernel's arguments, of these Numba types, from a launch record.

    Each takes a 64-bit word: a pointer as its address, an integer as int64, and a float as float64.
    """

    @instruction(lambda words: types.Tuple(kinds))
    def unpack(builder: Any, words: Value) -> Any:
        values = []
        for index, kind in enumerate(kinds):
            word = builder.load(builder.gep(words.ir, [INT64(index)]))
            if isinstance(kind, Pointer):
                word = builder.inttoptr(word, kind.stored_as.as_pointer())
            elif kind == types.float32:
                word = builder.fptrunc(builder.bitcast(word, ir.DoubleType()), FLOAT)
            values.append(word)
        return cgutils.make_anonymous_struct(builder, values)

    return unpack
