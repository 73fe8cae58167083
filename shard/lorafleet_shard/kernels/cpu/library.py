"""Loads compiled kernels into this process from a cache of object files, and compiles those that are missing.

A kernel's file is `<the kernel cache>/<target>-<fingerprint>/<name>.<dtype>`.
"""

import fcntl
import hashlib
import os
import struct
import sys
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm
import msgspec

from lorafleet_shard import KERNEL_CACHE_VARIABLE
from lorafleet_shard.config.quantization import RUN
from lorafleet_shard.config.sizes import BLOCK_TOKENS
from lorafleet_shard.kernels.cpu import target

WORKER = "worker"  # the name under which the thread pool's loop is loaded
DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Kernel:
    """A kernel that is loaded and ready to launch."""

    name: str
    dtype: str
    address: int  # of its entry
    arguments: struct.Struct  # packs its arguments into a launch record
    engine: llvm.ExecutionEngine  # owns the machine code, which is freed with it


class _Compiled(msgspec.Struct):
    """A kernel as the cache keeps it. Its file holds a SHA-256 checksum, and then this as MessagePack."""

    entry: str  # the symbol to call
    arguments: str  # their `struct` format
    object_file: bytes


@cache
def load(name: str, dtype: str = "float32") -> Kernel:
    """Loads a kernel, once for each process.

    `name` is "module.function" in `source`, or WORKER. `dtype` is what the kernel's `Stored` pointers point to.
    """
    compiled = _fetch(name, dtype)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.current().machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(compiled.object_file))
    engine.finalize_object()
    return Kernel(
        name=name,
        dtype=dtype,
        address=engine.get_function_address(compiled.entry),
        arguments=struct.Struct(compiled.arguments),
        engine=engine,
    )


def _fetch(name: str, dtype: str) -> _Compiled:
    """Goes through the cache if there is a usable one, and otherwise compiles."""
    if root := os.environ.get(KERNEL_CACHE_VARIABLE):
        try:
            return _fetch_cached(name, dtype, Path(root, _fingerprint(), f"{name}.{dtype}"))
        except OSError as error:
            advice = "name another folder with --kernel-cache, or each start compiles it again"
            print(f"Cannot keep a compiled kernel in {root} ({error.strerror}); {advice}", file=sys.stderr, flush=True)
    return _compile(name, dtype)


def _fetch_cached(name: str, dtype: str, path: Path) -> _Compiled:
    """Reads the file, or compiles and writes it under its lock. Of shards that start together, only one compiles."""
    if compiled := _read(path):  # before any attempt to write, so that a read-only cache works
        return compiled
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if compiled := _read(path):  # another process wrote it while this one waited
            return compiled
        compiled = _compile(name, dtype)
        payload = msgspec.msgpack.encode(compiled)
        file.truncate(0)
        file.write(hashlib.sha256(payload).digest() + payload)
        return compiled


def _read(path: Path) -> _Compiled | None:
    """None if the file is missing, unfinished or damaged."""
    content = path.read_bytes() if path.exists() else b""
    digest = content[:DIGEST_BYTES]
    payload = content[DIGEST_BYTES:]
    if hashlib.sha256(payload).digest() != digest:
        return None
    return msgspec.msgpack.decode(payload, type=_Compiled)


def _compile(name: str, dtype: str) -> _Compiled:
    print(f"Compiling the CPU kernel {name} ({dtype}) for {target.current().name}", file=sys.stderr, flush=True)
    from lorafleet_shard.kernels.cpu import compiler  # Numba takes a second to import, and much memory

    if name == WORKER:
        module = compiler.compile_worker()
        arguments = ""
    else:
        module, arguments = compiler.compile_kernel(name, dtype)
    object_file = target.current().machine().emit_object(module)
    return _Compiled(entry=compiler.ENTRY, arguments=arguments, object_file=object_file)


@cache
def _fingerprint() -> str:
    """A digest of everything that the machine code depends on, so that another release's files are never loaded."""
    package = Path(__file__).parent
    sources = sorted(package.glob("source/*.py"))
    sources += [package / name for name in ("compiler.py", "library.py", "target.py")]
    facts = (target.current(), version("numba"), version("llvmlite"), BLOCK_TOKENS, RUN)
    digest = hashlib.sha256(repr(facts).encode() + b"".join(path.read_bytes() for path in sources))
    return f"{target.current().name}-{digest.hexdigest()[:16]}"
