"""A batch's output file, which is also its record of progress: a later run skips the requests that it has a result for.

Results are only ever appended, and of two for one request, the later counts. So a retry may be killed at any moment.
The failures that it has replaced are removed afterwards, by writing a copy and renaming that over the file.
"""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Set
from pathlib import Path
from typing import BinaryIO

from lorafleet.cli.batch.requests import BatchRequest, Json, ResumeKey
from lorafleet_router.errors import StartError

RESULT_PREFIX = b'{"id": "batch_req_'  # how each line begins


@contextlib.contextmanager
def open_results(path: Path) -> Iterator["ResultFile"]:
    """Locks the file for the block. However that ends, the file is left with no failure that has been replaced."""
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that was just ending may have renamed its copy over the file that this one opened.
            is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())
        except BlockingIOError:
            is_ours = False
        if not is_ours:
            raise StartError(f"another run is writing to {path}")
        results = ResultFile(path, file)
        try:
            yield results
        finally:
            results.remove_replaced_lines()


class ResultFile:
    """The results so far, those of earlier runs included."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.succeeded: dict[ResumeKey, bool] = {}  # for each request that has a result
        self._path = path
        self._file = file
        self._lines = 0
        self._line_of_failure: dict[ResumeKey, int] = {}  # for each request whose latest result is a failure
        self._replaced_lines: set[int] = set()
        self._read()

    def append(self, request: BatchRequest, response: Json | None, error: Json | None) -> None:
        result = {"id": request.id, "custom_id": request.custom_id, "response": response, "error": error}
        # UTF-8 cannot hold a lone surrogate. Its backslash form is also its escape in JSON.
        self._file.write(json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self._file.flush()
        self._lines += 1
        self._note(request.resume_key, succeeded=error is None)

    def forget_mended_lines(self, in_input: Set[ResumeKey]) -> None:
        """Counts the errors of malformed lines as replaced, if the input no longer has those lines."""
        for resume_key, line in self._line_of_failure.items():
            malformed_line_id, _ = resume_key
            if malformed_line_id and resume_key not in in_input:
                self._replaced_lines.add(line)

    def remove_replaced_lines(self) -> None:
        if not self._replaced_lines:
            return
        path = self._path.resolve()  # a symbolic link stays one
        copy = path.with_name(f".{path.name}.tmp")
        try:
            with copy.open("wb") as kept:
                shutil.copymode(path, copy)
                self._file.seek(0)
                kept.writelines(line for number, line in enumerate(self._file, 1) if number not in self._replaced_lines)
                kept.flush()
                os.fsync(kept.fileno())
            copy.replace(path)
        except OSError as error:
            message = f"{self._path} has every result, and still has the failures that later lines replace: {error}"
            raise StartError(message) from None
        finally:
            copy.unlink(missing_ok=True)

    def _read(self) -> None:
        """A last line that an interruption cut short is removed."""
        self._file.seek(0)
        end = 0  # of the last whole line
        for line in self._file:
            if not line.endswith(b"\n") and RESULT_PREFIX.startswith(line[: len(RESULT_PREFIX)]):
                self._file.truncate(end)
                break
            end += len(line)
            self._lines += 1
            if not line.strip():
                continue
            try:
                result = json.loads(line)
                resume_key = ("" if result["response"] else result["id"], result["custom_id"])
                self._note(resume_key, succeeded=result["error"] is None)
            except (ValueError, TypeError, KeyError):
                message = f"line {self._lines} of {self._path} is not a batch's result; name another OUT"
                raise StartError(message) from None

    def _note(self, resume_key: ResumeKey, *, succeeded: bool) -> None:
        """Takes in the result on the latest line."""
        if earlier_failure := self._line_of_failure.pop(resume_key, None):
            self._replaced_lines.add(earlier_failure)
        if not succeeded:
            self._line_of_failure[resume_key] = self._lines
        self.succeeded[resume_key] = succeeded
