"""How many threads compute a CPU's steps.

They spin between operators, since waking one costs more than most operators do. But a spinning thread that shares
a core holds up the very thread that it waits for. So the shard gives up the cores that other processes want.
"""

import contextlib
import glob
import time
from pathlib import Path

import torch

WINDOW_SECONDS = 0.2
RETRY_SECONDS = 10.0


class ThreadTuner:
    """For the thread that steps."""

    def __init__(self) -> None:
        self._most = torch.get_num_threads()
        self._looked = self._changed = time.monotonic()
        self._waited = _waited()

    def adjust(self) -> None:
        """Call between steps."""
        now = time.monotonic()
        if self._most == 1 or now < self._looked + WINDOW_SECONDS:
            return
        threads = torch.get_num_threads()
        waited = _waited()
        lacking = max(0, round((waited - self._waited) / (now - self._looked)))
        self._looked = now
        self._waited = waited
        wanted = max(1, threads - lacking) if lacking or now < self._changed + RETRY_SECONDS else self._most
        if wanted != threads:
            torch.set_num_threads(wanted)
            self._changed = now


def _waited() -> float:
    """The seconds for which this process's threads were ready but had no core; 0 if the kernel does not say."""
    total = 0
    for path in glob.glob("/proc/self/task/*/schedstat"):  # noqa: PTH207 (pathlib's raises if a thread ends meanwhile)
        with contextlib.suppress(OSError):
            total += int(Path(path).read_text().split()[1])
    return total / 1e9
