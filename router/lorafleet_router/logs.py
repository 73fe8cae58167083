"""Logging that never blocks: a thread writes the lines, and those it has no room for are dropped and counted."""

import contextlib
import json
import logging
import os
import queue
import select
import threading
from datetime import UTC, datetime
from typing import Any

MAX_WAITING_LINES = 1000


class Log(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.dropped, self.as_json = 0, False
        self._descriptor = descriptor
        self._lines: queue.Queue[bytes | threading.Event] = queue.Queue(MAX_WAITING_LINES)
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        """As JSON, a record's `fields` take the place of its text."""
        if self.as_json:
            fields = getattr(record, "fields", None) or {"message": self.format(record)}
            self._put(_json_line(record.levelname.lower(), fields))
        else:
            level = "" if record.levelno == logging.INFO else f"{record.levelname.capitalize()}: "
            self._put(f"{level}{self.format(record)}\n".encode(errors="backslashreplace"))

    def write(self, data: bytes) -> None:
        """What a shard printed."""
        if self.as_json:
            lines = filter(str.strip, data.decode(errors="replace").splitlines())
            data = b"".join(_json_line("info", {"source": "shard", "message": line}) for line in lines)
        self._put(data)

    def _put(self, data: bytes) -> None:
        try:
            self._lines.put_nowait(data)
        except queue.Full:
            self.dropped += 1

    def flush(self) -> None:
        """Waits a second at most, since nobody may be reading."""
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(written := threading.Event())
            written.wait(1)

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            try:
                while line:
                    select.select([], [self._descriptor], [])  # whoever shares the pipe may have made it non-blocking
                    line = line[os.write(self._descriptor, line) :]
            except OSError:
                self.dropped += 1


def _json_line(level: str, fields: dict[str, Any]) -> bytes:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": now, "level": level} | fields).encode() + b"\n"


def install(quiet: bool) -> Log:
    handler = Log(2)
    logging.basicConfig(handlers=[handler], format="%(message)s", level=logging.WARNING, force=True)
    logging.getLogger(__package__).setLevel(logging.ERROR if quiet else logging.INFO)
    logging.captureWarnings(True)
    return handler
