"""Tells from a copier's temporary files that an adapter's folder is in the middle of an update.

Most copiers fill a temporary file, and rename it when it is whole. Meanwhile the folder may hold a new config beside
the old weights, and neither of them changes, so the two would pass for a finished adapter.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from lorafleet_shard.loader.sources import FILES

ABANDONED_SECONDS = 30  # a temporary file that has not changed for this long is left from a copy that died
ADAPTER_FILE = "|".join(re.escape(Path(name).name) for name in FILES)
SUFFIXES = r".*te?mp|part(\..*)?|filepart|download|crdownload|incomplete"
# The names of temporary files, in which `target` is the name that the file will get.
TEMPORARY_NAMES = [
    # With these, any file counts, since the copier may turn to optimizer.pt between the weights and the tokenizer.
    re.compile(r"\.(?P<target>.+\..+)\.[A-Za-z0-9]{6}"),  # rsync
    re.compile(r"(?P<target>.+?)(\.[a-z0-9]{8})?\.partial"),  # rclone
    # With these, only an adapter's own files count, since a log that is written for ever could have such a name.
    re.compile(rf"(?P<target>{ADAPTER_FILE})\.[0-9A-Fa-f]{{8}}"),  # aws s3, boto3
    re.compile(rf"\.(?P<target>{ADAPTER_FILE})\.(?!sw.$).+"),  # any hidden twin but an editor's swap file
    re.compile(rf"(.*\.)?(?P<target>{ADAPTER_FILE})_?\.({SUFFIXES})"),  # gsutil, Syncthing, browsers, scripts
    re.compile(r"\.tmp[A-Za-z0-9]{6}"),  # safetensors
]
HF_DOWNLOADS = ".cache/huggingface/download"  # where `hf download --local-dir` keeps its temporary files


def find_unfinished_copy(folder: Path) -> str | None:
    """The path below `folder` of a temporary file whose copy seems to go on, if there is one."""
    for temporary, target in _temporary_files(folder):
        try:
            changed_at = temporary.lstat().st_ctime
        except FileNotFoundError:  # it has just been renamed, and the next file may follow
            changed_at = time.time()
        except OSError:
            continue
        if abs(time.time() - changed_at) < ABANDONED_SECONDS and not _has_arrived(target, since=changed_at):
            return str(temporary.relative_to(folder))
    return None


def _temporary_files(folder: Path) -> Iterator[tuple[Path, Path | None]]:
    """Each temporary file, with the file that it will become if its name says so."""
    for subfolder in {Path(name).parent for name in FILES}:
        for entry in _entries(folder / subfolder):
            if not entry.is_dir():
                if match := next(filter(None, (name.fullmatch(entry.name) for name in TEMPORARY_NAMES)), None):
                    target = match.groupdict().get("target")
                    yield Path(entry), folder / subfolder / target if target else None
            elif entry.name.startswith(".") and not entry.name.startswith(".."):  # two dots are Kubernetes' volumes
                # With --partial-dir or --delay-updates, rsync keeps files under their own names in a hidden folder.
                for kept in _entries(Path(entry)):
                    if str(subfolder / kept.name) in FILES:
                        yield Path(kept), folder / subfolder / kept.name
    for entry in _entries(folder / HF_DOWNLOADS):
        if entry.name.endswith(".incomplete"):
            yield Path(entry), None


def _has_arrived(target: Path | None, since: float) -> bool:
    """Whether a later copy has brought the file, so that the temporary one is only a leftover."""
    with contextlib.suppress(OSError):
        return target is not None and target.stat().st_ctime > since
    return False


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
