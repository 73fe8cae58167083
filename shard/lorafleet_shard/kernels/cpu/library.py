"""The compiled kernels of this process, loaded from a cache of object files and compiled only if they are not there."""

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

WORKER = "worker"
DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Kernel:
    name: str
    address: int
    arguments: struct.Struct
    engine: llvm.ExecutionEngine  # owns the machine code


class _Compiled(msgspec.Struct):
    """A cache file is the SHA-256 of this as MessagePack, followed by the MessagePack."""

    entry: str
    arguments: str
    object_file: bytes


@cache
def load(name: str, element: str = "float32") -> Kernel:
    """`name` is "module.function" in `source`, or WORKER. `element` is the type behind its `Stored` pointers."""
    compiled = _fetch(name, element)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.current().machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(compiled.object_file))
    engine.finalize_object()
    return Kernel(name, engine.get_function_address(compiled.entry), struct.Struct(compiled.arguments), engine)


def _fetch(name: str, element: str) -> _Compiled:
    if root := os.environ.get(KERNEL_CACHE_VARIABLE):
        try:
            return _fetch_cached(name, element, Path(root, _fingerprint(), f"{name}.{element}"))
        except OSError as error:
            cure = "name another folder with --kernel-cache, or each start compiles it again"
            print(f"Cannot keep a compiled kernel in {root} ({error.strerror}); {cure}", file=sys.stderr, flush=True)
    return _compile(name, element)


def _fetch_cached(name: str, element: str, path: Path) -> _Compiled:
    """Under the file's lock, so that of several shards that start together, one compiles and the others wait."""
    if compiled := _read(path):  # needs no right to write
        return compiled
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if compiled := _read(path):
            return compiled
        compiled = _compile(name, element)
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


def _compile(name: str, element: str) -> _Compiled:
    print(f"Compiling the CPU kernel {name} ({element}) for {target.current().name}", file=sys.stderr, flush=True)
    from lorafleet_shard.kernels.cpu import compiler  # Numba takes a second to import, and much memory

    module, arguments = (compiler.compile_worker(), "") if name == WORKER else compiler.compile_kernel(name, element)
    return _Compiled(compiler.ENTRY, arguments, target.current().machine().emit_object(module))


@cache
def _fingerprint() -> str:
    """Of everything that the machine code depends on, so that another release's files are never taken for ours."""
    package = Path(__file__).parent
    sources = sorted(package.glob("source/*.py"))
    sources += [package / name for name in ("compiler.py", "library.py", "target.py")]
    facts = (target.current(), version("numba"), version("llvmlite"), BLOCK_TOKENS, RUN)
    digest = hashlib.sha256(repr(facts).encode() + b"".join(path.read_bytes() for path in sources))
    return f"{target.current().name}-{digest.hexdigest()[:16]}"
