"""Removes bookkeeping from Triton's interpreter that takes most of its time and changes no result.

The interpreter runs each operation of a kernel, such as `x + 1`, through the compiler's front end. That checks and
promotes the types, and then asks a builder for casts, broadcasts and the addition, which the builder does in NumPy.
The front end sees only types and constants, never a tensor's values. So it runs once for each signature here, and
the calls that it made to the builder are replayed from then on.
"""

from dataclasses import dataclass, replace
from functools import cache

import triton.language as tl
from triton.runtime import interpreter

BUILDER = interpreter.interpreter_builder
FRONT_END = interpreter.interpreter_semantic
# These take tensors and constants, and give one tensor. So do a tensor's operators, which are replayed too.
REPLAYED = {
    "abs", "arange", "cast", "dot", "exp", "exp2", "full", "load", "log", "maximum", "minimum", "reshape", "store",
    "to", "where",
}  # fmt: skip


@dataclass(slots=True)
class Placeholder:
    """Stands for values that are known only in a replay. The arguments are numbered first, and then each result."""

    index: int


class Trace:
    """The builder's calls for one operation with one signature. It stands in for the builder while it records."""

    def __init__(self, operation, args, kwargs):
        self._calls = []
        self._num_values = 0
        args = [self._without_values(arg) for arg in args]
        kwargs = {name: self._without_values(arg) for name, arg in kwargs.items()}
        FRONT_END.builder = self
        try:
            self._result = operation(*args, **kwargs, _semantic=FRONT_END)
        finally:
            FRONT_END.builder = BUILDER

    def __getattr__(self, name):
        member = getattr(BUILDER, name)

        def record(*args):
            if not any(isinstance(arg, Placeholder) for arg in args):
                return member(*args)  # a type or a constant, which is the same in every replay
            self._calls.append((name, args))
            return self._new_placeholder()

        return record if callable(member) else member

    def replay(self, values):
        """`values` has the handle of each tensor among the arguments."""
        for name, args in self._calls:
            known = [values[arg.index] if type(arg) is Placeholder else arg for arg in args]
            values.append(getattr(BUILDER, name)(*known))
        result = object.__new__(tl.tensor)  # its constructor would work out the shape again
        result.__dict__.update(self._result.__dict__)
        if type(result.handle) is Placeholder:
            result.handle = values[result.handle.index]
        return result

    def _without_values(self, arg):
        return tl.tensor(self._new_placeholder(), arg.type) if isinstance(arg, tl.tensor) else arg

    def _new_placeholder(self):
        self._num_values += 1
        return Placeholder(self._num_values - 1)


def with_replay(operation):
    """The operation of `triton.language`, traced at its first call with each signature."""
    traces = {}

    def call(*args, _semantic=None, **kwargs):
        if FRONT_END.builder is not BUILDER:  # it is a part of an operation that is being traced
            return operation(*args, **kwargs, _semantic=FRONT_END)
        signature = [*kwargs]
        handles = []
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, tl.tensor):
                signature.append(arg.type.name)
                handles.append(arg.handle)
            else:
                signature.append(repr(arg))  # unlike equality, this tells 1 from 1.0 and 0.0 from -0.0
        signature = tuple(signature)
        if signature not in traces:
            traces[signature] = Trace(operation, args, kwargs)
        return traces[signature].replay(handles)

    return call


@cache
def speed_up():
    """Changes the interpreter for the rest of this process."""
    _replay_operations()
    _patch_language_once()
    _cache_numpy_dtypes()
    BUILDER.options = replace(BUILDER.options, sanitize_overflow=False)  # outside debug mode, its findings are dropped


def _replay_operations():
    patch_attribute = interpreter._patch_attr

    def patch(owner, name, operation, builder, scope):
        is_operator = name.startswith("__")
        if owner in (tl, tl.core, tl.math, tl.tensor) and (is_operator or name in REPLAYED):
            scope.set_attr(owner, name, with_replay(operation))
        else:
            patch_attribute(owner, name, operation, builder, scope)

    interpreter._patch_attr = patch


def _patch_language_once():
    """Triton patches its whole language at every call of a jitted function, and undoes that after each launch.

    Nothing is compiled in a process that interprets, so the patches can stay.
    """
    patched_modules = set()
    patch_language = interpreter._patch_lang

    def patch(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()  # with nothing to undo

    interpreter._patch_lang = patch


def _cache_numpy_dtypes():
    """Triton builds its table of all dtypes at each look-up."""
    look_up = interpreter._get_np_dtype
    by_name = {}

    def cached(dtype):
        if dtype.name not in by_name:
            by_name[dtype.name] = look_up(dtype)
        return by_name[dtype.name]

    interpreter._get_np_dtype = cached
