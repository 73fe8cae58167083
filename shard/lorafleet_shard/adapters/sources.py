"""Finds adapters by name in the configured folders, and reads copies of their files."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

from lorafleet_shard.errors import AdapterError, AdapterNotFoundError

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in PEFT's order of preference
TEXT_FILES = ("chat_template.jinja", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
TOKEN_FILES = ("tokenizer.json", "added_tokens.json")
FILES = (CONFIG, *WEIGHTS, *TEXT_FILES, *TOKEN_FILES)
MAX_SIDE_FILE_BYTES = 64 << 20
MAX_DEPTH = 8
SETTLE_SECONDS = 1


class Sources:
    def __init__(self, roots: Sequence[str], named: Mapping[str, str]) -> None:
        self._roots = [Path(root) for root in roots]
        self._named = {name: Path(path) for name, path in named.items()}

    def find(self, name: str) -> Path:
        """Links inside a root are followed, because its owner made them; a name alone never leads out."""
        if name in self._named:
            return self._named[name]
        parts = name.split("/")
        if len(parts) <= MAX_DEPTH and all(map(_is_visible, parts)):
            for root in self._roots:
                if _is_adapter(folder := root.joinpath(*parts)):
                    return folder
        raise AdapterNotFoundError(name)

    def names(self, limit: int | None = None) -> list[str]:
        found = chain(self._named, *(_walk(root, (), frozenset()) for root in self._roots))
        return sorted(set(islice(found, limit)))


def stamp(folder: Path) -> str:
    """Changes whenever a file does. The change time catches copies that keep size and modification time."""
    marks = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in _present(folder).items()]
    return hashlib.sha256(repr(marks).encode()).hexdigest()


def is_being_written(folder: Path) -> bool:
    """New weights beside an old config can look valid, so a change counts only once the files have been still."""
    return any(abs(time.time() - status.st_ctime) < SETTLE_SECONDS for status in _present(folder).values())


def read_files(folder: Path, max_weight_bytes: int) -> dict[str, bytes]:
    """Copies, never mappings: a mapped file that is overwritten changes under its reader, or kills it."""
    present = _present(folder)
    weights = next((name for name in WEIGHTS if name in present), None)
    if CONFIG not in present or weights is None:
        raise AdapterError(f"its folder has no {WEIGHTS[0] if CONFIG in present else CONFIG}")
    files = {}
    for name, status in present.items():
        if name in WEIGHTS and name != weights:
            continue
        if not stat.S_ISREG(status.st_mode):
            raise AdapterError(f"{name} is not a regular file")
        if name == weights and status.st_size > max_weight_bytes:
            raise AdapterError(
                f"{name} has {status.st_size:,} bytes, and the adapter pool takes no file over "
                f"{max_weight_bytes:,}; raise --adapter-memory-fraction or --memory-limit"
            )
        if name != weights and status.st_size > MAX_SIDE_FILE_BYTES:
            raise AdapterError(f"{name} has {status.st_size:,} bytes, over the limit of {MAX_SIDE_FILE_BYTES:,}")
        try:
            files[name] = (folder / name).read_bytes()
        except OSError as error:
            raise AdapterError(f"cannot read {name}: {error.strerror}") from None
    return files


def _present(folder: Path) -> dict[str, os.stat_result]:
    present = {}
    for name in FILES:
        try:
            present[name] = (folder / name).stat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise AdapterError(f"cannot read {name}: {error.strerror}") from None
    return present


def _is_visible(part: str) -> bool:
    """Leading dots cover "..", and the hidden folders of tools and of Kubernetes volumes."""
    return bool(part) and not part.startswith(".") and not any(c < " " or "\ud800" <= c <= "\udfff" for c in part)


def _is_adapter(folder: Path) -> bool:
    # Unlike Path.exists, this also says no to a name that is too long for the file system.
    return any(os.path.exists(folder / name) for name in (CONFIG, *WEIGHTS))  # noqa: PTH110


def _walk(folder: Path, parts: tuple[str, ...], above: frozenset[int]) -> Iterator[str]:
    if parts and _is_adapter(folder):
        yield "/".join(parts)
    try:
        inode = folder.stat().st_ino
        if inode in above or len(parts) == MAX_DEPTH:
            return
        with os.scandir(folder) as entries:
            children = [entry.name for entry in entries if _is_visible(entry.name) and entry.is_dir()]
    except OSError:
        return
    for child in sorted(children):
        yield from _walk(folder / child, (*parts, child), above | {inode})
