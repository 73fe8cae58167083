"""Tells how much room the disk of --cache-dir lacks, so that the router can remove just enough idle files."""

import contextlib
import errno
import shutil
from collections.abc import Iterator
from pathlib import Path

from lorafleet_shard.errors import DiskFullError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def lacking_bytes(folder: Path, size: int) -> int:
    """How much must be freed before `size` bytes fit into the folder."""
    return max(0, size - shutil.disk_usage(folder).free)


@contextlib.contextmanager
def writing(folder: Path, size: int) -> Iterator[None]:
    """For a block that writes `size` bytes into the folder, and removes them if it fails. Raises `DiskFullError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        # A quota, or a lack of inodes, does not show in the free space.
        raise DiskFullError(lacking_bytes(folder, size) or size) from None
