"""The names of the adapters below a folder, kept up to date without reading every subfolder each time.

A folder's change time moves when an entry is added to it or removed, so only folders whose time has moved are read
again. Even asking for 100,000 times is too slow for every listing. A large tree is therefore checked in three degrees:

- every listing checks the folders in which a change is most likely, starting with those that hold the adapters;
- after SWEEP_SECONDS, a listing checks the time of every folder;
- after REREAD_SECONDS, it reads every folder, since a mounted bucket may never change a folder's time.
"""

import math
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from lorafleet_shard.loader.sources import CONFIG, MAX_DEPTH, SAFE_PART, WEIGHTS

SMALL_TREE = 500  # folders; up to this many are all read for each listing
WATCHED_FOLDERS = 2000  # checked by every listing
SWEEP_SECONDS = 10
REREAD_SECONDS = 300
TICK_SECONDS = 2  # the coarsest clock of a file system; a second change within one tick may not move a folder's time
ROOT = ""
ADAPTER_FILES = frozenset({CONFIG, *WEIGHTS})  # any of these makes a folder an adapter


class _Folder(NamedTuple):
    """A folder as it was last read. The defaults are those of one that could not be read."""

    identity: tuple[int, int] | None = None  # its device and inode
    changed_at: float = math.inf  # infinite if a further change might not show, so that it is read again
    is_adapter: bool = False
    children: Sequence[str] = ()  # their whole names


class FolderIndex:
    """The folders below a root, by their paths from there. Paths are strings, as `Path` would cost most of the time."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._folders: dict[str, _Folder] = {}
        self._watched: list[str] = []
        self._names: Sequence[str] = ()
        self._swept_at = -math.inf
        self._reread_at = -math.inf

    def first_names(self, limit: int) -> Sequence[str]:
        """Reads no more folders than it takes to find so many adapters."""
        folders: dict[str, _Folder] = {}
        return list(islice((name for name in self._walk(ROOT, folders) if folders[name].is_adapter), limit))

    def names(self) -> Sequence[str]:
        with self._lock:
            now = time.monotonic()
            if len(self._folders) <= SMALL_TREE or now - self._reread_at >= REREAD_SECONDS:
                self._folders = {}
                self._summarize(self._add(ROOT))
                self._reread_at = self._swept_at = time.monotonic()
            elif now - self._swept_at >= SWEEP_SECONDS:
                self._update(list(self._folders))
                self._swept_at = time.monotonic()
            else:
                self._update(self._watched)
            return self._names

    def _update(self, names: list[str]) -> None:
        """Reads those of these folders again that have changed."""
        changed = []
        for name in names:
            known = self._folders.get(name)
            if known is None or self._is_current(name, known):
                continue
            folder = self._folders[name] = self._read(name, self._folders)
            if folder._replace(changed_at=known.changed_at) == known:
                continue
            changed.append(name)
            gone = set(known.children)
            new = set(folder.children)
            # If the name now leads to another folder, as after a link was switched, nothing below it can be kept.
            if folder.identity == known.identity:
                gone, new = gone - new, new - gone
            for child in gone:
                self._remove(child)
            for child in new:
                changed += self._add(child)
        if changed:
            self._summarize({*self._watched, *changed} & self._folders.keys())

    def _summarize(self, candidates: Iterable[str]) -> None:
        """Works out the adapters' names, and which of the candidates to watch."""
        self._names = sorted([name for name, folder in self._folders.items() if folder.is_adapter])
        self._watched = sorted(candidates, key=self._likelihood_of_change)[-WATCHED_FOLDERS:]

    def _likelihood_of_change(self, name: str) -> tuple[bool, bool, bool, float]:
        """The root ranks first, then folders that hold adapters or are about to be one, and then the newest."""
        folder = self._folders[name]
        return name == ROOT, folder.identity is not None, not folder.is_adapter, folder.changed_at

    def _add(self, name: str) -> list[str]:
        """Reads a folder and all below it, and returns their names."""
        return list(self._walk(name, self._folders))

    def _remove(self, name: str) -> None:
        for child in self._folders.pop(name).children:
            self._remove(child)

    def _walk(self, name: str, folders: dict[str, _Folder]) -> Iterator[str]:
        """Reads a folder and all below it into `folders`, and yields each name as it goes."""
        folder = folders[name] = self._read(name, folders)
        yield name
        for child in folder.children:
            yield from self._walk(child, folders)

    def _is_current(self, name: str, known: _Folder) -> bool:
        try:
            status = os.stat(f"{self._root}/{name}")  # noqa: PTH116
        except OSError:
            return known.identity is None
        return status.st_ctime == known.changed_at and (status.st_dev, status.st_ino) == known.identity

    def _read(self, name: str, folders: dict[str, _Folder]) -> _Folder:
        """`folders` has those above this one."""
        path = f"{self._root}/{name}"
        try:
            status = os.stat(path)  # noqa: PTH116
            entries = list(os.scandir(path))
        except OSError:
            return _Folder()
        identity = (status.st_dev, status.st_ino)
        prefix = f"{name}/" if name else ""
        # Any link counts as a folder. Following it here would be slow, and it may lead to one later.
        children = [
            prefix + entry.name
            for entry in entries
            if (entry.is_symlink() or entry.is_dir()) and SAFE_PART.fullmatch(entry.name)
        ]
        if children and (prefix.count("/") >= MAX_DEPTH or _is_above(identity, name, folders)):
            children = []
        return _Folder(
            identity=identity,
            changed_at=status.st_ctime if abs(time.time() - status.st_ctime) >= TICK_SECONDS else math.inf,
            is_adapter=name != ROOT and not ADAPTER_FILES.isdisjoint(entry.name for entry in entries),
            children=sorted(children) or (),
        )


def _is_above(identity: tuple[int, int], name: str, folders: dict[str, _Folder]) -> bool:
    """Whether this folder is also one of those above `name`, so that a link has made a loop."""
    while name != ROOT:
        name = name.rpartition("/")[0]
        if folders[name].identity == identity:
            return True
    return False
