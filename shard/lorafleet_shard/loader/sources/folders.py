"""Adapters in local folders. Links inside one are followed, because its owner made them."""

import errno
import os
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from lorafleet_shard.errors import AdapterError
from lorafleet_shard.loader.sources import CONFIG, FILES, SETTLE_SECONDS, WEIGHTS, Snapshot, is_safe


class FolderSource:
    """The `Source` for a folder of adapters. An adapter's name is its path below that folder."""

    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def look(self, name: str) -> Snapshot | None:
        return _look(self._root / name) if is_safe(name) else None

    def names(self, below: str = "", ancestors: frozenset[int] = frozenset()) -> Iterator[str]:
        """The adapters in the subfolder `below`. `ancestors` has the inodes of the folders above, to stop at a loop."""
        folder = self._root / below
        try:
            if below and any((folder / name).exists() for name in (CONFIG, *WEIGHTS)):
                yield below
            if (inode := folder.stat().st_ino) in ancestors:
                return
            with os.scandir(folder) as entries:
                children = [f"{below}/{entry.name}".removeprefix("/") for entry in entries if entry.is_dir()]
        except OSError:
            return
        for child in sorted(filter(is_safe, children)):
            yield from self.names(child, ancestors | {inode})


class NamedFolders:
    """The `Source` for adapters whose names and folders were given one by one."""

    def __init__(self, folders: Mapping[str, str]) -> None:
        self._folders = folders

    def look(self, name: str) -> Snapshot | None:
        return _look(Path(self._folders[name])) if name in self._folders else None

    def names(self) -> Iterator[str]:
        return iter(self._folders)


def _look(folder: Path) -> Snapshot:
    """The state of the adapter's files in this folder. The snapshot has no files if the folder does not exist."""
    present = {}
    for name in FILES:
        try:
            present[name] = (folder / name).stat()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                raise AdapterError(f"cannot read {name}: {error.strerror}") from None

    def read(name: str) -> bytes:
        if not stat.S_ISREG(present[name].st_mode):  # reading a named pipe would never end
            raise AdapterError(f"{name} is not a regular file")
        try:
            return (folder / name).read_bytes()
        except OSError as error:
            raise AdapterError(f"cannot read {name}: {error.strerror}") from None

    # The change time catches copies that keep size and modification time.
    versions = [
        (name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for name, status in present.items()
    ]
    settled = all(abs(time.time() - status.st_ctime) >= SETTLE_SECONDS for status in present.values())
    sizes = {name: status.st_size for name, status in present.items()}
    return Snapshot(sizes=sizes, stamp=repr(versions), read=read, settled=settled)
