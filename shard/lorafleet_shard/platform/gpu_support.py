"""Refuses a GPU, or a machine, on which Triton's kernels cannot run, and names the cure."""

import os
import shutil
import subprocess
import sys
import sysconfig
from typing import Any

import torch

from lorafleet_shard.errors import ModelError

# Below this compute capability, Triton uses no tensor cores and attention needs more shared memory than there is.
MIN_CAPABILITY = (8, 0)


def checked_architecture(properties: Any) -> str:
    """The compiler's name for a GPU with these `torch.cuda` properties, such as sm_90 or gfx942."""
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    architecture = f"sm_{properties.major}{properties.minor}"
    if (properties.major, properties.minor) < MIN_CAPABILITY:
        raise ModelError(
            f"this GPU ({properties.name}) is {architecture}, and the kernels need sm_80 or later, "
            "such as an A10G, L4, A100 or RTX 30; use a newer GPU, or --device cpu"
        )
    return architecture


def check_triton() -> None:
    """Starts Triton's driver, which builds a C module on first use. The first launch would do so only much later."""
    try:
        import triton

        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # each missing part fails with another type
        raise ModelError(_missing_build_tool() or f"Triton cannot use this GPU: {error}") from error


def _missing_build_tool() -> str | None:
    """Says whether the C compiler or Python's headers are missing. It looks for them where Triton does."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        problem = f"CC names {compiler}, which was not found" if compiler else "neither gcc nor clang is on the PATH"
        return f"Triton needs a C compiler, and {problem}; install one (apt install gcc), or name it in CC"
    headers = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-E", f"-I{headers}", "-x", "c", "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=False).returncode:
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        return (
            f"Triton needs Python's C headers, and {compiler} cannot read Python.h from {headers}; "
            f"install them (apt install {python}-dev libc6-dev)"
        )
    return None
