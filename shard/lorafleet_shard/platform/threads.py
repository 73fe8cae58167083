"""Adjusts how many threads compute a step on a CPU.

OpenMP's threads spin between operators, since waking one costs more than most operators do. But a spinning thread that
shares a core holds up the very thread that it waits for. So the shard gives up the cores that other processes want.
"""

import contextlib
import glob
import time
from pathlib import Path

import torch

WINDOW_SECONDS = 0.2  # the least time over which waits are measured
RETRY_SECONDS = 10.0  # after this long with no change, all threads are tried again


class ThreadTuner:
    """Drops a thread for each core that the process is short of. Only the step thread may use it."""

    def __init__(self) -> None:
        self._max_threads = torch.get_num_threads()
        self._measured_at = time.monotonic()
        self._changed_at = self._measured_at
        self._waited = _run_queue_seconds()

    def adjust(self) -> None:
        """Call this between steps."""
        now = time.monotonic()
        if self._max_threads == 1 or now < self._measured_at + WINDOW_SECONDS:
            return
        threads = torch.get_num_threads()
        waited = _run_queue_seconds()
        # Each second of waiting in each second of the window means one core too few.
        missing_cores = max(0, round((waited - self._waited) / (now - self._measured_at)))
        self._measured_at = now
        self._waited = waited
        if missing_cores or now < self._changed_at + RETRY_SECONDS:
            wanted = max(1, threads - missing_cores)
        else:
            wanted = self._max_threads
        if wanted != threads:
            torch.set_num_threads(wanted)
            self._changed_at = now


def _run_queue_seconds() -> float:
    """The seconds for which this process's threads were ready but had no core; 0 if Linux does not say."""
    nanoseconds = 0
    for path in glob.glob("/proc/self/task/*/schedstat"):  # noqa: PTH207 (pathlib's raises if a thread ends meanwhile)
        with contextlib.suppress(OSError):
            nanoseconds += int(Path(path).read_text().split()[1])
    return nanoseconds / 1e9
