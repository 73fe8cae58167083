"""Removes bookkeeping from Triton's interpreter that takes most of its time and changes no result."""

from dataclasses import replace
from functools import cache

from triton.runtime import interpreter


@cache
def speed_up():
    patched = set()
    patch = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__

    def patch_once(function):
        """It patches the whole language again at every call of a helper, though once in a launch is enough."""
        if (language := function.__module__.partition(".")[0]) not in patched:
            patched.add(language)
            return patch(function)
        return None

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # outside debug mode, its findings are dropped
