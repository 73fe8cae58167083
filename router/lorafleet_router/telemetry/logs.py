"""Logging that never blocks: a thread writes the lines, and those it has no room for are dropped and counted."""

import contextlib
import io
import json
import logging
import os
import select
import threading
from datetime import UTC, datetime
from typing import Any

MAX_WAITING_BYTES = 8 << 20  # every open request can end in one iteration of the event loop, with a line each


class LogHandler(logging.Handler):
    """Writes the router's records, and what the shards print, to one file descriptor, as text or as JSON lines."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.dropped = 0
        self._as_json = False
        self._descriptor = descriptor
        self._lines: list[bytes] = []
        self._unwritten = 0  # bytes
        self._changed = threading.Condition()
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        """As JSON, a record's `fields` take the place of its text."""
        if self._as_json:
            fields = getattr(record, "fields", None) or {"message": self.format(record)}
            self._put(_json_line(record.levelname.lower(), fields))
        else:
            level = "" if record.levelno == logging.INFO else f"{record.levelname.capitalize()}: "
            self._put(f"{level}{self.format(record)}\n".encode(errors="backslashreplace"))

    def write(self, data: bytes, source: str = "shard") -> None:
        """Takes output that was printed, and did not come through `logging`."""
        if self._as_json:
            lines = filter(str.strip, data.decode(errors="replace").splitlines())
            data = b"".join(_json_line("info", {"source": source, "message": line}) for line in lines)
        self._put(data)

    def in_format(self, log_format: str) -> contextlib.AbstractContextManager[object]:
        """JSON takes over sys.stderr too, to which libraries write their own warnings and progress."""
        self._as_json = log_format == "json"
        stream = io.TextIOWrapper(io.BufferedWriter(_Printed(self)), "utf-8", "backslashreplace", line_buffering=True)
        return contextlib.redirect_stderr(stream) if self._as_json else contextlib.nullcontext()

    def _put(self, data: bytes) -> None:
        with self._changed:
            if self._unwritten + len(data) > MAX_WAITING_BYTES:
                self.dropped += 1
            else:
                self._lines.append(data)
                self._unwritten += len(data)
                self._changed.notify_all()

    def flush(self) -> None:
        """Waits a second at most, since nobody may be reading."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten, 1)

    def _write(self) -> None:
        """The thread. It writes all waiting lines at once, since a busy event loop seldom lets go of the GIL."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                lines = self._lines
                self._lines = []
            data = b"".join(lines)
            left = memoryview(data)
            try:
                while left:
                    select.select([], [self._descriptor], [])  # whoever shares the pipe may have made it non-blocking
                    left = left[os.write(self._descriptor, left) :]
            except OSError:
                self.dropped += len(lines)
            with self._changed:
                self._unwritten -= len(data)
                self._changed.notify_all()


class _Printed(io.RawIOBase):
    """Stands in for sys.stderr, and passes what is printed there to the handler."""

    def __init__(self, log: LogHandler) -> None:
        self._log = log

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._log.write(bytes(data), "router")
        return len(data)


def _json_line(level: str, fields: dict[str, Any]) -> bytes:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": now, "level": level} | fields).encode() + b"\n"


def install(quiet: bool) -> LogHandler:
    """Sends all logging to the standard error. With `quiet`, the router logs only errors."""
    handler = LogHandler(descriptor=2)
    logging.basicConfig(handlers=[handler], format="%(message)s", level=logging.WARNING, force=True)
    logging.getLogger("lorafleet_router").setLevel(logging.ERROR if quiet else logging.INFO)
    logging.captureWarnings(True)
    return handler
