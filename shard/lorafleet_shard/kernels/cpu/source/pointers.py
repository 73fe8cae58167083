"""Pointers as in C: `p + n` moves by elements, and `p[n]` reads or writes one. Floats of any width read as float32."""

import operator
from collections.abc import Sequence
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from lorafleet_shard.kernels.cpu.source.floats import SHORT, as_float32, narrow, widen
from lorafleet_shard.kernels.cpu.source.jit import FLOAT, INT32, INT64, Value, call, instruction

# A kernel's annotations give the types of its arguments.
Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int32"]
Longs = Annotated[Any, "int64"]
Bytes = Annotated[Any, "uint8"]
Stored = Annotated[Any, "stored"]  # the kernel is compiled once for each type that this stands for

BYTE = ir.IntType(8)
FLOATING = {"float32": FLOAT, "bfloat16": SHORT, "float16": SHORT}
INTEGRAL = {"int32": INT32, "int64": INT64}  # any other element is a byte


class Pointer(types.Type):
    def __init__(self, element: str) -> None:
        self.element = element
        self.stored_as = (FLOATING | INTEGRAL).get(element, BYTE)
        super().__init__(f"Pointer({element})")


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pointer) -> None:
        super().__init__(manager, kind, kind.stored_as.as_pointer())


@instruction(lambda pointer, count: pointer)
def _advance(builder: Any, pointer: Value, count: Value) -> Any:
    return builder.gep(pointer.ir, [count.ir])


@instruction(lambda pointer: types.float32 if pointer.element in FLOATING else types.int64)
def _read(builder: Any, pointer: Value) -> Any:
    value = builder.load(pointer.ir)
    if pointer.type.element in FLOATING:
        return widen(builder, value, pointer.type.element)
    return builder.sext(value, INT64)


@instruction(lambda pointer, value: types.none)
def _write(builder: Any, pointer: Value, value: Value) -> None:
    if pointer.type.element in FLOATING:
        builder.store(narrow(builder, as_float32(builder, value), pointer.type.element), pointer.ir)
    else:
        builder.store(builder.trunc(value.ir, pointer.type.stored_as), pointer.ir)


def _pointer_operator(operation: Any, implementation: Any) -> None:
    def choose(*kinds: Any) -> Any:
        return implementation if isinstance(kinds[0], Pointer) else None

    overload(operation, jit_options={"forceinline": True}, strict=False)(choose)


_pointer_operator(operator.add, lambda pointer, count: _advance(pointer, count))
_pointer_operator(operator.getitem, lambda pointer, index: _read(_advance(pointer, index)))
_pointer_operator(operator.setitem, lambda pointer, index, value: _write(_advance(pointer, index), value))


@instruction(lambda pointer: types.boolean)
def is_given(builder: Any, pointer: Value) -> Any:
    """False where the host passed None."""
    return cgutils.is_not_null(builder, pointer.ir)


@instruction(lambda count: Pointer("float32"))
def stack_floats(builder: Any, count: Value) -> Any:
    """Scratch that lasts until the job ends, so never take it in a loop."""
    scratch = builder.alloca(FLOAT, count.ir)
    scratch.align = 64
    return scratch


@instruction(lambda count: Pointer("int64"))
def stack_longs(builder: Any, count: Value) -> Any:
    return builder.alloca(INT64, count.ir)


@instruction(lambda pointer: types.none)
def prefetch(builder: Any, pointer: Value) -> None:
    """Starts to bring a cache line in. Any address is harmless."""
    address = builder.bitcast(pointer.ir, BYTE.as_pointer())
    for_reading = INT32(0)
    into_every_level = INT32(3)
    data = INT32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_every_level, data)


def unpacker(kinds: Sequence[Any]) -> Any:
    """An instruction that reads a kernel's arguments, of these Numba types, from a launch's 64-bit words."""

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
